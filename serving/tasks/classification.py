"""The best classes, with their probabilities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchcrate.serving.tasks.classes import Labels, named


def answer(outputs: NDArray[Any], are_probabilities: bool, labels: Labels, top_k: int) -> dict[str, Any]:
    values = outputs.astype(np.float64).ravel()
    scores = values if are_probabilities else _probabilities(values)
    best = np.argsort(-scores, kind="stable")[:top_k].tolist()
    return {
        "predictions": [{**named(index, labels), "score": float(f"{scores[index]:.6g}")} for index in best]
    }


def _probabilities(values: NDArray[np.float64]) -> NDArray[np.float64]:
    if values.size == 1:
        return np.asarray((1 + np.tanh(values / 2)) / 2)
    powers: NDArray[np.float64] = np.exp(values - values.max())
    return powers / float(powers.sum())
