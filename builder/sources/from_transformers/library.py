"""transformers' own processor, model and postprocessing."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from PIL import Image

from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.tasks import image, masks
from torchcrate.serving.tasks.base import Answer, Options


def pixel_values(processor: Any, picture: Image.Image, recipe: Recipe) -> Batch:
    """A processor that keeps the picture's shape is asked to pad it to the fixed input."""
    height, width = recipe.size
    padding = {"do_pad": True, "pad_size": {"height": height, "width": width}} if recipe.short_side else {}
    inputs: Batch = processor(picture, return_tensors="pt", **padding)["pixel_values"][0].float().numpy()
    return inputs


@dataclass(frozen=True)
class Run:
    outputs: Any
    input_size: tuple[int, int]
    padded_size: tuple[int, int]


@dataclass(frozen=True)
class Transformers:
    """Subclasses add a task's `row` and `postprocess`."""

    output: ClassVar[str] = "logits"
    processor: Any
    model: Any
    recipe: Recipe  # only for the size to pad to

    @property
    def name(self) -> str:
        return f"transformers {transformers.__version__}"

    def preprocess(self, picture: Image.Image) -> Batch:
        return pixel_values(self.processor, picture, self.recipe)

    @torch.no_grad()
    def run(self, inputs: Batch) -> Run:
        padded_size = inputs.shape[-2:]
        if self.recipe.short_side:  # the judge is the answer for the picture alone, without padding
            rows, columns = np.nonzero(inputs.any(axis=0))
            inputs = inputs[:, : rows.max() + 1, : columns.max() + 1]
        # A model with a text side needs no text for this method.
        call = self.model.get_image_features if hasattr(self.model, "text_model") else self.model
        return Run(
            call(pixel_values=torch.tensor(inputs)[None], return_dict=True), inputs.shape[-2:], padded_size
        )

    def row(self, outputs: Run) -> Row:
        return {self.output: outputs.outputs[self.output][0].numpy()}

    def postprocess(self, outputs: Run, picture: Image.Image) -> Answer:
        return {"outputs": {name: values.tolist() for name, values in self.row(outputs).items()}}

    def named(self, index: int) -> dict[str, Any]:
        return {"index": index, "label": self.model.config.id2label[index]}


class Classifier(Transformers):
    def postprocess(self, outputs: Run, picture: Image.Image) -> Answer:
        pipeline = transformers.ImageClassificationPipeline(
            model=self.model, image_processor=self.processor, device="cpu"
        )
        ranked = pipeline.postprocess(outputs.outputs, top_k=self.model.config.num_labels)
        # The pipeline gives names only, and classes may share one.
        indices: dict[str, list[int]] = {}
        for index in outputs.outputs.logits[0].argsort().tolist():
            indices.setdefault(self.named(index)["label"], []).append(index)
        return {"predictions": [{"index": indices[item["label"]].pop(), **item} for item in ranked]}


class Embedder(Transformers):
    def row(self, outputs: Run) -> Row:
        name = "image_embeds" if "image_embeds" in outputs.outputs else "pooler_output"
        return {"embedding": outputs.outputs[name][0].flatten().numpy()}

    def postprocess(self, outputs: Run, picture: Image.Image) -> Answer:
        return {"embedding": self.row(outputs)["embedding"].tolist()}


class Detector(Transformers):
    def row(self, outputs: Run) -> Row:
        (found,) = self.processor.post_process_object_detection(outputs.outputs, -1, [outputs.input_size])
        return {name: found[name].numpy() for name in ("boxes", "labels", "scores")}

    def frame(self, outputs: Run, picture: Image.Image) -> tuple[float, float]:
        """The size, in the picture's pixels, of which the boxes are shares."""
        return outputs.input_size if _stands_for_the_input(picture, outputs) else picture.size[::-1]

    def postprocess(self, outputs: Run, picture: Image.Image) -> Answer:
        size, frame = (picture.height, picture.width), self.frame(outputs, picture)
        (found,) = self.processor.post_process_object_detection(outputs.outputs, Options().min_score, [frame])
        columns = (found[name].tolist() for name in ("labels", "scores", "boxes"))
        items = [
            {**self.named(i), "score": score, "box": box} for i, score, box in zip(*columns, strict=True)
        ]
        return {"size": list(size), "detections": sorted(items, key=lambda item: -item["score"])}


class FramedDetector(Detector):
    """The processor has a `pad_size`, and gives training its boxes as shares of the padded input."""

    @torch.no_grad()
    def run(self, inputs: Batch) -> Run:
        rows, columns = np.nonzero(inputs.any(axis=0))
        mask = torch.zeros(1, *inputs.shape[-2:], dtype=torch.long)
        mask[:, : rows.max(initial=0) + 1, : columns.max(initial=0) + 1] = 1
        outputs = self.model(pixel_values=torch.tensor(inputs)[None], pixel_mask=mask, return_dict=True)
        return Run(outputs, inputs.shape[-2:], inputs.shape[-2:])

    def frame(self, outputs: Run, picture: Image.Image) -> tuple[float, float]:
        if _stands_for_the_input(picture, outputs):
            return outputs.padded_size
        height, width = self.processor(picture, do_pad=False, return_tensors="pt")["pixel_values"].shape[-2:]
        return picture.height * outputs.padded_size[0] / height, picture.width * outputs.padded_size[
            1
        ] / width


def _stands_for_the_input(picture: Image.Image, outputs: Run) -> bool:
    """Where the user changed the recipe, a blank picture stands for the input, with its padding."""
    return not picture.getbbox() and (picture.height, picture.width) == outputs.padded_size


class Segmenter(Transformers):
    def postprocess(self, outputs: Run, picture: Image.Image) -> Answer:
        size = (picture.height, picture.width)
        (mask,) = self.processor.post_process_semantic_segmentation(outputs.outputs, target_sizes=[size])
        return {
            "size": list(size),
            "classes": [self.named(index) for index in mask.unique().tolist()],
            "mask": masks.encoded(Image.fromarray(mask.numpy().astype(np.uint16))),
        }


class DepthEstimator(Transformers):
    output = "predicted_depth"

    def postprocess(self, outputs: Run, picture: Image.Image) -> Answer:
        sizes = [(picture.height, picture.width)]
        (found,) = self.processor.post_process_depth_estimation(outputs.outputs, target_sizes=sizes)
        return image.of_values(found["predicted_depth"].numpy())
