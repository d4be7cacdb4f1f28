"""One picture's outputs as the JSON that `predict` and the server answer with."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchcrate.preprocessing.recipe import Placement
from torchcrate.serving.backends.base import Row
from torchcrate.serving.errors import ServingError
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.tasks import classification, detection, segmentation

MIN_SCORE = 0.05


def answer(
    info: ModelInfo, row: Row, placement: Placement, top_k: int = 5, min_score: float = MIN_SCORE
) -> dict[str, Any]:
    """`top_k` limits a classifier's predictions, and `min_score` a detector's."""
    for name, values in row.items():
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise ServingError(f"The model's output {name} holds NaN or infinity for this picture.")
    if info.task == "detection":
        return detection.answer(row, info.labels, placement, info.recipe.size, min_score)
    if info.task == "raw":
        return {"outputs": {name: values.tolist() for name, values in row.items()}}
    scores = row[scores_name([spec.name for spec in info.outputs])]
    if info.task == "classification":
        return classification.answer(scores, info.probabilities, info.labels, top_k)
    return segmentation.answer(scores, info.probabilities, info.labels, placement, info.recipe.size)


def scores_name(outputs: Sequence[str]) -> str:
    """The output that holds a classifier's or segmenter's scores."""
    return next((name for name in ("logits", "out") if name in outputs), outputs[0])
