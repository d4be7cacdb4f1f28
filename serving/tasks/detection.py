"""Boxes, with masks and keypoints where the model has them, in the upright picture's pixels."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchcrate.preprocessing.recipe import Fit, Placement
from torchcrate.serving.comparison import Gap, incomparable, largest_gap
from torchcrate.serving.errors import ServingError
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row, arrays_of
from torchcrate.serving.tasks import detection_answers, detection_matching, detection_nms, masks
from torchcrate.serving.tasks.base import (
    Answer,
    Change,
    Options,
    Outputs,
    Task,
)
from torchcrate.serving.tasks.classes import named
from torchcrate.serving.tasks.drawing import Canvas
from torchcrate.serving.tasks.schema import CLASS, INTEGER, NUMBER, PNG, array, record

_TORCHSERVE_MIN_SCORE = 0.5
_EXTRAS = {
    "mask": record(box=array(INTEGER), png=PNG),
    "keypoints": array(record({"score": NUMBER}, x=NUMBER, y=NUMBER)),
}


class Detection(Task):
    expects = "a dict of boxes, labels and scores for each picture"
    schema = record(
        size=array(INTEGER), detections=array(record(_EXTRAS, **CLASS, score=NUMBER, box=array(NUMBER)))
    )
    default_fit: Fit | None = "pad"
    has_classes = has_background = dynamic_shapes = drawable = True
    metric = "mAP"
    change_measure = "the most score that a detection gains or loses, counting a moved box by its overlap"
    min_working_pixels = 800 * 1333

    def accepts(self, outputs: Outputs) -> bool:
        names = {name.removeprefix("output_0_") for name in outputs}
        return detection_nms.has_candidates(outputs) or {"boxes", "labels", "scores"} <= names

    def class_count(self, outputs: Outputs) -> int | None:
        return int(outputs["class_logits"].shape[2]) if detection_nms.has_candidates(outputs) else None

    def rows(self, output: Any, count: int, to_array: Callable[[Any], NDArray[Any]]) -> list[Row]:
        if isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], list):
            output = output[1]  # torchvision's scripted detectors give (losses, detections)
        if not (isinstance(output, list | tuple) and all(isinstance(item, Mapping) for item in output)):
            return super().rows(output, count, to_array)
        if len(output) != count:
            raise ServingError(f"The detector gave {len(output)} results for {count} pictures.")
        return [arrays_of(item, self.output_name, to_array) for item in output]

    def varying_outputs(self, row: Row) -> Sequence[str]:
        if detection_nms.has_candidates(row):
            return ()
        return [name for name, values in row.items() if values.shape[:1] == row["scores"].shape]

    def compare(self, actual: Row, expected: Row, tolerance: float) -> Gap:
        if gap := incomparable(actual, expected):
            return gap
        if detection_matching.is_well_formed(actual) and detection_matching.is_well_formed(expected):
            return detection_matching.compare(actual, expected, tolerance)
        return largest_gap(actual, expected)

    def compare_answers(self, actual: Answer, expected: Answer, info: ModelInfo) -> str | None:
        return detection_answers.compare(actual, expected, info)

    def change(self, new: Answer, old: Answer, info: ModelInfo) -> Change:
        return detection_answers.change(new, old, info)

    def is_empty(self, row: Row) -> bool:
        return "scores" in row and not row["scores"].size

    def answer_bytes(self, row: Row, info: ModelInfo, placement: Placement) -> int:
        return masks.working_bytes(placement, info.recipe.size)

    def assumed_planes(self, classes: int | None) -> int:
        return 100  # a mask for each of torchvision's most detections

    def draw(self, canvas: Canvas, answer: Answer) -> None:
        for item in reversed(answer["detections"]):  # the best ends on top
            canvas.detection(item)

    def for_torchserve(self, answer: Answer) -> list[dict[str, Any]]:
        found = (item for item in answer["detections"] if item["score"] >= _TORCHSERVE_MIN_SCORE)
        return [{item["label"]: item["box"], "score": item["score"]} for item in found]

    def answer(self, row: Row, info: ModelInfo, placement: Placement, options: Options) -> Answer:
        if detection_nms.has_candidates(row):
            row = detection_nms.suppressed(row, options.min_score)
        scores = row["scores"]
        boxes = _in_picture(row["boxes"].reshape(-1, 2, 2), placement).reshape(-1, 4).tolist()
        found = []
        for at in np.argsort(-scores, kind="stable").tolist():
            left, top, right, bottom = boxes[at]
            # A box with no area left lay in the padding.
            if scores[at] < options.min_score or right <= left or bottom <= top:
                continue
            item: dict[str, Any] = named(int(row["labels"][at]), info.labels)
            item.update(score=round(float(scores[at]), 6), box=boxes[at])
            if "masks" in row:
                options.check()
                box = (int(left), int(top), math.ceil(right), math.ceil(bottom))
                inside = row["masks"][at].reshape(row["masks"].shape[-2:]) > 0.5
                mask = Image.fromarray(masks.in_picture(inside, placement, info.recipe.size, box))
                item["mask"] = {"box": list(box), "png": masks.encoded(mask)}
            if "keypoints" in row:
                item["keypoints"] = _keypoints(row, at, placement)
            found.append(item)
        return {"size": list(placement.picture_size), "detections": found}


def _in_picture(points: NDArray[Any], placement: Placement) -> NDArray[np.float64]:
    """The last dimension is (x, y), and a placement's is (y, x)."""
    moved = (points.astype(np.float64) - placement.offset[::-1]) / placement.scale[::-1]
    return np.asarray(np.clip(moved, 0, placement.picture_size[::-1]).round(2))


def _keypoints(row: Row, at: int, placement: Placement) -> list[dict[str, float]]:
    keypoints = row["keypoints"][at]
    points = [{"x": x, "y": y} for x, y in _in_picture(keypoints[:, :2], placement).tolist()]
    if "keypoints_scores" in row:
        for point, score in zip(points, row["keypoints_scores"][at].tolist(), strict=True):
            point["score"] = round(score, 4)
    return points
