"""The best classes, with their probabilities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchcrate.serving.tasks.classes import Labels, named

# Wide enough for a softmax in bf16.
_SUM_TOLERANCE = 0.01


def answer(outputs: NDArray[Any], labels: Labels, top_k: int) -> dict[str, Any]:
    scores = probabilities(outputs)
    best = np.argsort(-scores, kind="stable")[:top_k].tolist()
    return {
        "predictions": [{**named(index, labels), "score": float(f"{scores[index]:.6g}")} for index in best]
    }


def probabilities(outputs: NDArray[Any]) -> NDArray[np.float64]:
    values = outputs.astype(np.float64).ravel()
    if values.size == 1:
        return np.asarray((1 + np.tanh(values / 2)) / 2)
    # A model that ends in a softmax must not get a second one.
    if values.min() >= 0 and abs(values.sum() - 1) < _SUM_TOLERANCE:
        return values
    powers: NDArray[np.float64] = np.exp(values - values.max())
    return powers / float(powers.sum())
