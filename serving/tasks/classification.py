"""The best classes, with their probabilities."""

import re

import numpy as np
from numpy.typing import NDArray

from torchcrate.preprocessing.recipe import Placement
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.tasks.base import (
    Answer,
    Clues,
    Options,
    Outputs,
    Task,
    scores_in,
    scores_name,
    scores_of,
)
from torchcrate.serving.tasks.classes import named
from torchcrate.serving.tasks.drawing import Canvas
from torchcrate.serving.tasks.schema import CLASS, NUMBER, array, record

_EMBEDDING_WORDS = re.compile(r"embed|emb\b|proj|feat|encod|latent|repr|descriptor", re.I)
_CLASSIFIER_WORDS = re.compile(r"class|cls|logit", re.I)


class Classification(Task):
    expects = "scores of shape [batch, classes]"
    schema = record(predictions=array(record(**CLASS, score=NUMBER)))
    output_name = "logits"
    has_classes = has_scores = drawable = True
    metric = "top-1"

    def accepts(self, outputs: Outputs) -> bool:
        scores = scores_in(outputs)
        return scores is not None and scores[0].size == scores.shape[1]

    def is_likely(self, outputs: Outputs, clues: Clues) -> bool:
        """Class scores and embeddings have the same form, so this is a guess."""
        if "logits" in outputs:
            return True
        scores = outputs[scores_name(list(outputs))]
        classes = scores.shape[1]
        is_unit_vector = abs(np.linalg.norm(scores) - 1) < 1e-4 < abs(scores.sum() - 1)
        if classes == 1 or len(outputs) > 1 or is_unit_vector:
            return False
        heads = [(name, shape) for name, shape in clues.layers.items() if shape[0] == classes]
        head, shape = heads[-1] if heads else ("", ())
        words = f"{clues.names} {head}"
        if heads and _CLASSIFIER_WORDS.search(words):
            return True
        # Embeddings come from a pooled convolution, or have a width like 128 or 768.
        is_linear = not clues.layers or len(shape) == 2
        return is_linear and classes % 64 != 0 and not _EMBEDDING_WORDS.search(words)

    def class_count(self, outputs: Outputs) -> int:
        return int(outputs[scores_name(list(outputs))].shape[1])

    def answer(self, row: Row, info: ModelInfo, placement: Placement, options: Options) -> Answer:
        values = scores_of(row, info).astype(np.float64).ravel()
        scores = values if info.probabilities else _probabilities(values)
        best = np.argsort(-scores, kind="stable")[: options.top_k].tolist()
        return {"predictions": [{**named(i, info.labels), "score": float(f"{scores[i]:.6g}")} for i in best]}

    def answer_bytes(self, row: Row, info: ModelInfo, placement: Placement) -> int:
        return 0

    def draw(self, canvas: Canvas, answer: Answer) -> None:
        canvas.legend(answer["predictions"], "score")

    def for_torchserve(self, answer: Answer) -> dict[str, float]:
        scores: dict[str, float] = {}
        for item in answer["predictions"]:
            scores.setdefault(item["label"], item["score"])  # ImageNet has two classes called "crane"
        return scores


def _probabilities(values: NDArray[np.float64]) -> NDArray[np.float64]:
    if values.size == 1:
        return np.asarray((1 + np.tanh(values / 2)) / 2)
    powers: NDArray[np.float64] = np.exp(values - values.max())
    return powers / float(powers.sum())
