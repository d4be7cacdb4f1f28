"""The best classes, where any number of them may be true at once."""

import numpy as np
from numpy.typing import NDArray

from torchcrate.serving.tasks.classification import Classification, sigmoid


class Multilabel(Classification):
    metric = "multi-label mAP"
    has_best_class = False

    def activation(self, logits: NDArray[np.float64]) -> NDArray[np.float64]:
        return sigmoid(logits)
