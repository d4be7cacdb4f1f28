"""One picture's outputs as the JSON that `predict` and the server answer with."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchcrate.preprocessing.recipe import Placement
from torchcrate.serving.backends.base import Row
from torchcrate.serving.errors import ServingError
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.tasks import classification, detection, segmentation

MIN_SCORE = 0.05
_MASK_BYTES_A_PIXEL = 20
# A Python float, its place in a list, and its text.
_RAW_BYTES_A_VALUE = 64


def answer(
    info: ModelInfo,
    row: Row,
    placement: Placement,
    top_k: int = 5,
    min_score: float = MIN_SCORE,
    *,
    check: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """`top_k` limits a classifier's predictions, and `min_score` a detector's.

    `check` is called between the steps of a long answer, and stops it by raising.
    """
    for name, values in row.items():
        # The extremes show any NaN or infinity, and need no second array.
        if values.dtype.kind == "f" and values.size and not np.isfinite([values.min(), values.max()]).all():
            raise ServingError(f"The model's output {name} holds NaN or infinity for this picture.")
    if info.task == "detection":
        return detection.answer(row, info.labels, placement, info.recipe.size, min_score, check)
    if info.task == "raw":
        return {"outputs": {name: values.tolist() for name, values in row.items()}}
    scores = row[scores_name([spec.name for spec in info.outputs])]
    if info.task == "classification":
        return classification.answer(scores, info.probabilities, info.labels, top_k)
    return segmentation.answer(scores, info.probabilities, info.labels, placement, info.recipe.size, check)


def working_bytes(info: ModelInfo, row: Row, placement: Placement) -> int:
    """The most memory that making and encoding an answer takes."""
    if info.task == "raw":
        return _RAW_BYTES_A_VALUE * sum(values.size for values in row.values())
    return _MASK_BYTES_A_PIXEL * max(math.prod(placement.picture_size), math.prod(info.recipe.size))


def scores_name(outputs: Sequence[str]) -> str:
    """The output that holds a classifier's or segmenter's scores."""
    return next((name for name in ("logits", "out") if name in outputs), outputs[0])
