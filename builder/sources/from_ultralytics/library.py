"""Ultralytics' own predictor, as `predict(rect=False)` sets it up."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

from torchcrate.builder.sources import user_code
from torchcrate.builder.sources.from_ultralytics.heads import SMALLEST_SCORE
from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.tasks.base import Answer, Options


def opened(path: Path, suffix: str) -> Any:
    """A `YOLO`. The first import decides what Ultralytics may do, so this is the only way in."""
    user_code.keep_offline()
    # It replaces Pillow's `open` with one that tries to install a package for each broken picture.
    with mock.patch.object(Image, "open", Image.open):
        from ultralytics import YOLO

    # It goes by a file's name: yolov5n.pt, for one, would be swapped for a download.
    link = user_code.scratch_folder() / f"model{suffix}"
    link.symlink_to(path.resolve())
    return YOLO(str(link))


def predictor_of(model: Any, size: tuple[int, int] | None) -> Any:
    """Predicting once loads and fuses the model, and settles its size and transforms."""
    sized = {"imgsz": list(size)} if size else {}
    blank = np.zeros((32, 32, 3), np.uint8)
    model.predict(blank, rect=False, conf=Options().min_score, device="cpu", verbose=False, **sized)
    return model.predictor


@dataclass(frozen=True)
class Ultralytics:
    predictor: Any

    @property
    def name(self) -> str:
        import ultralytics

        return f"Ultralytics {ultralytics.__version__}"

    def preprocess(self, picture: Image.Image) -> Batch:
        inputs: Batch = self.predictor.preprocess([_bgr(picture)])[0].numpy()
        return inputs

    @torch.inference_mode()
    def run(self, inputs: Batch) -> Any:
        return self.predictor.inference(torch.tensor(inputs)[None])

    def row(self, outputs: Any) -> Row:
        from ultralytics.utils.ops import xywh2xyxy

        # A checkpoint also returns what its head computed on the way, and an exported file does not.
        final, raw = outputs if isinstance(outputs, list | tuple) else (outputs, None)
        if self.predictor.args.task == "classify":
            row = {"logits": (final if raw is None else raw)[0]}
        elif self.predictor.model.end2end:
            found = final[0][final[0, :, 4] > 0]
            row = {"boxes": found[:, :4], "labels": found[:, 5].long(), "scores": found[:, 4]}
        else:
            logits = final[:, 4:].logit(SMALLEST_SCORE) if raw is None else raw.get("one2many", raw)["scores"]
            row = {"boxes": xywh2xyxy(final[0, :4].T), "class_logits": logits[0].T}
        return {name: tensor.numpy() for name, tensor in row.items()}

    @torch.inference_mode()
    def postprocess(self, outputs: Any, picture: Image.Image) -> Answer:
        final = outputs[0] if isinstance(outputs, list | tuple) else outputs
        inputs = torch.empty(1, 3, *self.predictor.imgsz)  # only its shape is read
        (result,) = self.predictor.postprocess(final.clone(), inputs, [_bgr(picture)])

        def item(index: float, score: float) -> dict[str, Any]:
            return {"index": int(index), "label": result.names[int(index)], "score": score}

        if result.probs is not None:
            ranked = sorted(enumerate(result.probs.data.tolist()), key=lambda pair: -pair[1])
            return {"predictions": [item(*pair) for pair in ranked]}
        found = [
            {**item(index, score), "box": [left, top, right, bottom]}
            for left, top, right, bottom, score, index in result.boxes.data.tolist()
            if right > left and bottom > top  # Ultralytics flattens a box in the padding, and keeps it
        ]
        return {"size": [picture.height, picture.width], "detections": found}


def _bgr(picture: Image.Image) -> Any:
    return np.ascontiguousarray(np.asarray(picture)[..., ::-1])
