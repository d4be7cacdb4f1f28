"""Boxes, with masks and keypoints where the model has them, in the upright picture's pixels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchcrate.preprocessing.recipe import Placement
from torchcrate.serving.backends.base import Row
from torchcrate.serving.tasks import masks
from torchcrate.serving.tasks.classes import Labels, named


def answer(
    row: Row,
    labels: Labels,
    placement: Placement,
    input_size: tuple[int, int],
    min_score: float,
    check: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    scores = row["scores"]
    boxes = _in_picture(row["boxes"].reshape(-1, 2, 2), placement).reshape(-1, 4).tolist()
    found = []
    for at in np.argsort(-scores, kind="stable").tolist():
        left, top, right, bottom = boxes[at]
        # A box with no area left lay in the padding.
        if scores[at] < min_score or right <= left or bottom <= top:
            continue
        item: dict[str, Any] = named(int(row["labels"][at]), labels)
        item.update(score=round(float(scores[at]), 6), box=boxes[at])
        if "masks" in row:
            check()
            box = (int(left), int(top), math.ceil(right), math.ceil(bottom))
            inside = row["masks"][at].reshape(row["masks"].shape[-2:]) > 0.5
            mask = Image.fromarray(masks.in_picture(inside, placement, input_size, box))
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
