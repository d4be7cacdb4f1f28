"""The best classes, with their probabilities."""

import re

import numpy as np
from numpy.typing import NDArray

from torchcrate.preprocessing.recipe import Placement
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.tasks import agreement
from torchcrate.serving.tasks.base import (
    Answer,
    Change,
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
_SHARE_OF_BEST = 0.05  # tightens the tolerance where every score is low


class Classification(Task):
    expects = "scores of shape [batch, classes]"
    schema = record(predictions=array(record(**CLASS, score=NUMBER)))
    output_name = "logits"
    has_classes = has_best_class = has_scores = drawable = True
    metric: str | None = "top-1"
    change_measure = "the largest change of a score"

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
        scores = values if info.probabilities else self.activation(values)
        best = np.argsort(-scores, kind="stable")[: options.top_k].tolist()
        return {"predictions": [{**named(i, info.labels), "score": float(f"{scores[i]:.6g}")} for i in best]}

    def activation(self, logits: NDArray[np.float64]) -> NDArray[np.float64]:
        if logits.size == 1:
            return sigmoid(logits)
        powers: NDArray[np.float64] = np.exp(logits - logits.max())
        return powers / float(powers.sum())

    def compare_answers(self, actual: Answer, expected: Answer, info: ModelInfo) -> str | None:
        ours, theirs = actual["predictions"], expected["predictions"]
        got, want = ({item["index"]: item["score"] for item in each} for each in (ours, theirs))
        if got.keys() != want.keys():
            return f"the classes differ: there are {len(got)} instead of {len(want)}, or other ones"
        tolerance = min(agreement.SCORE_TOLERANCE, _SHARE_OF_BEST * max(map(abs, want.values())))
        tolerance = max(tolerance * agreement.slack(info), 1e-6)
        worst = max(want, key=lambda index: abs(got[index] - want[index]))
        if abs(got[worst] - want[worst]) <= tolerance:
            return agreement.other_names(ours, theirs, info)
        label = next(item["label"] for item in theirs if item["index"] == worst)
        detail = f"{label!r} (class {worst}) has {got[worst]:.4g} instead of {want[worst]:.4g}"
        if np.allclose(sorted(got.values()), sorted(want.values()), rtol=0, atol=tolerance):
            return f"the classes differ in their order: the scores are the same, but {detail}"
        sums = sum(got.values()), sum(want.values())
        cause = f", as after another activation: they add up to {sums[0]:.3g} instead of {sums[1]:.3g}"
        return f"the scores differ: {detail}" + cause * (abs(sums[0] - sums[1]) > tolerance)

    def change(self, new: Answer, old: Answer, info: ModelInfo) -> Change:
        got, want = ({item["index"]: item["score"] for item in each["predictions"]} for each in (new, old))
        amount = max(abs(got.get(index, 0) - want.get(index, 0)) for index in got | want)
        return Change(amount, self.changed_decision(new, old))

    def changed_decision(self, new: Answer, old: Answer) -> str | None:
        bests = [each["predictions"][0] for each in (new, old)]
        if self.best_class(new)[0] == self.best_class(old)[0] and bests[0]["label"] == bests[1]["label"]:
            return None
        got, want = (f"{best['label']!r} (class {best['index']}, {best['score']:.4g})" for best in bests)
        return f"the best class is {got} instead of {want}"

    def best_class(self, answer: Answer) -> tuple[int, float]:
        best, *others = answer["predictions"]
        if others:
            return best["index"], best["score"]
        # A single score stands for two classes: yes and no.
        return int(best["score"] > 0.5), max(best["score"], 1 - best["score"])

    def answer_bytes(self, row: Row, info: ModelInfo, placement: Placement) -> int:
        return 0

    def draw(self, canvas: Canvas, answer: Answer) -> None:
        canvas.legend(answer["predictions"], "score")

    def for_torchserve(self, answer: Answer) -> dict[str, float]:
        scores: dict[str, float] = {}
        for item in answer["predictions"]:
            scores.setdefault(item["label"], item["score"])  # ImageNet has two classes called "crane"
        return scores


def sigmoid(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
