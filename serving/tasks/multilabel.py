"""The best classes, where any number of them may be true at once."""

import numpy as np
from numpy.typing import NDArray

from torchcrate.serving.tasks.base import Answer
from torchcrate.serving.tasks.classification import Classification, sigmoid


class Multilabel(Classification):
    metric = "multi-label mAP"
    has_best_class = False

    def activation(self, logits: NDArray[np.float64]) -> NDArray[np.float64]:
        return sigmoid(logits)

    def changed_decision(self, new: Answer, old: Answer) -> str | None:
        before = {item["index"]: item["score"] for item in old["predictions"]}
        for item in new["predictions"]:
            if (item["score"] > 0.5) != ((score := before.get(item["index"], 0)) > 0.5):
                return f"{item['label']!r} crosses 0.5: it has {item['score']:.4g} instead of {score:.4g}"
        return None
