"""torchvision's presets and models, used as its documentation uses them."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

from torchcrate.serving.outputs import Batch, Row, leaves
from torchcrate.serving.tasks import masks
from torchcrate.serving.tasks.base import Answer, Options

Transform = Callable[[Image.Image], Tensor]


@dataclass(frozen=True)
class Classifier:
    module: nn.Module
    transform: Transform
    names: Sequence[str]
    name: str = f"torchvision {torchvision.__version__.partition('+')[0]}"

    def preprocess(self, picture: Image.Image) -> Batch:
        return self.transform(picture).numpy()

    @torch.no_grad()
    def run(self, inputs: Batch) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return self.module(torch.from_numpy(inputs)[None])

    def row(self, outputs: Any) -> Row:
        return {name: tensor[0].numpy() for name, tensor in leaves(outputs, "output").items()}

    def postprocess(self, outputs: Any, picture: Image.Image) -> Answer:
        logits = outputs[0].flatten()
        scores = logits.softmax(0) if len(logits) > 1 else logits.sigmoid()
        return {"predictions": [self._item(i, score=score) for i, score in enumerate(scores.tolist())]}

    def _item(self, index: int, **more: Any) -> dict[str, Any]:
        return {"index": index, "label": self.names[index] if index < len(self.names) else str(index), **more}


class Segmenter(Classifier):
    def postprocess(self, outputs: Any, picture: Image.Image) -> Answer:
        size = [picture.height, picture.width]
        scores = nn.functional.interpolate(outputs["out"], size, mode="bilinear")[0]
        winners = scores.argmax(0) if len(scores) > 1 else (scores[0].sigmoid() > 0.5).long()
        mask = Image.fromarray(winners.numpy().astype(np.uint16))
        classes = [self._item(index) for index in winners.unique().tolist()]
        return {"size": size, "classes": classes, "mask": masks.encoded(mask)}


class Detector(Classifier):
    def row(self, outputs: Any) -> Row:
        return {name: tensor.numpy() for name, tensor in outputs[0].items()}

    def postprocess(self, outputs: Any, picture: Image.Image) -> Answer:
        (found,), detections = outputs, []
        for at in torch.nonzero(found["scores"] >= Options.min_score).flatten().tolist():
            left, top, right, bottom = box = found["boxes"][at].tolist()
            item = self._item(int(found["labels"][at]), score=float(found["scores"][at]), box=box)
            if "masks" in found and right > left and bottom > top:
                around = (int(left), int(top), math.ceil(right), math.ceil(bottom))
                mask = Image.fromarray((found["masks"][at, 0] > 0.5).numpy()).crop(around)
                item["mask"] = {"box": list(around), "png": masks.encoded(mask)}
            if "keypoints" in found:
                item["keypoints"] = [{"x": x, "y": y} for x, y, _ in found["keypoints"][at].tolist()]
            detections.append(item)
        return {"size": [picture.height, picture.width], "detections": detections}


def of(
    module: nn.Module,
    preset: Any,
    config: Mapping[str, Any] | None,
    names: Sequence[str],
    size: tuple[int, int] | None,
) -> Classifier | None:
    """`config` is timm's, where the weights came with one. None if no preset can stand for it."""
    if not hasattr(preset, "resize_size"):
        return None if config else Detector(module, preset, names)
    preset = copy.copy(preset)
    if not hasattr(preset, "crop_size"):
        preset.resize_size = [min(size)] if size else preset.resize_size
        return None if config else Segmenter(module, preset, names)
    if config:
        _, height, width = config["input_size"]
        if height != width or (config.get("crop_mode") or "center") != "center" or len(config["mean"]) != 3:
            return None
        preset = type(preset)(
            crop_size=height,
            resize_size=math.floor(height / (config.get("crop_pct") or 0.875)),
            mean=config["mean"],
            std=config["std"],
            interpolation=transforms.InterpolationMode(config.get("interpolation", "bicubic")),
        )
    elif not size and hasattr(module, "image_size"):  # a ViT may have been built for another size
        size = (module.image_size, module.image_size)  # type: ignore[assignment]
    if size:
        preset.resize_size = [round(min(size) * preset.resize_size[0] / preset.crop_size[0])]
        preset.crop_size = list(size)
    return Classifier(module, preset, names)
