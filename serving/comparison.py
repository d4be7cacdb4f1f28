"""How far one picture's outputs are from the expected ones. Export and self-check share this measure."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchcrate.serving.backends.base import Row
from torchcrate.serving.folder import Task

_TIED_SHARE = 0.1  # of the detections, at most, may be missing or new because of ties
_FAINT_SCORE = 0.25  # above the score threshold of every torchvision detector
_RIVAL_OVERLAP = 0.3  # below the threshold of their non-maximum suppression


@dataclass(frozen=True, order=True)
class Gap:
    """The largest relative error and its place. The error is infinite for outputs of another kind."""

    error: float
    what: str

    def __str__(self) -> str:
        return (
            self.what if math.isinf(self.error) else f"{self.what} has a relative error of {self.error:.1e}"
        )


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """|actual - expected| / |expected| in the L2 norm; for integers, the share that differs."""
    if np.array_equal(actual, expected):
        return 0.0
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected))
    # Summed without BLAS, whose threads would go on spinning beside the model's.
    scale = np.square(expected, dtype=np.float64).sum()
    distance = np.square(np.subtract(actual, expected, dtype=np.float64)).sum()
    return math.sqrt(distance / scale) if scale else math.inf


def not_finite(row: Row) -> str | None:
    """The name of an output that holds NaN or infinity."""
    return next((name for name, array in row.items() if not np.isfinite(array).all()), None)


def is_detections(row: Row, task: Task) -> bool:
    return task == "detection" and {"boxes", "scores"} <= row.keys()


def compare(actual: Row, expected: Row, task: Task, tolerance: float) -> Gap:
    """`tolerance` says which detections count as tied."""
    if actual.keys() != expected.keys():
        return Gap(math.inf, f"the outputs are {sorted(actual)} instead of {sorted(expected)}")
    if name := not_finite(actual) or not_finite(expected):
        return Gap(math.inf, f"the output {name!r} holds NaN or infinity")
    if is_detections(expected, task) and _well_formed(actual) and _well_formed(expected):
        return _compare_detections(actual, expected, tolerance)
    return _compare_leaves(actual, expected)


def _compare_leaves(actual: Row, expected: Row) -> Gap:
    def gap(name: str) -> Gap:
        got, want = actual[name], expected[name]
        if got.shape != want.shape or (got.dtype.kind == "f") != (want.dtype.kind == "f"):
            kinds = [f"{array.dtype}{list(array.shape)}" for array in (got, want)]
            return Gap(math.inf, f"the output {name!r} is {kinds[0]} instead of {kinds[1]}")
        if math.isinf(error := relative_error(got, want)):
            return Gap(error, f"the output {name!r} should be all zeros")
        return Gap(error, f"the output {name!r}")

    return max(map(gap, expected), default=Gap(math.inf, "the model has no outputs"))


def _well_formed(row: Row) -> bool:
    count = row["scores"].shape
    return len(count) == 1 and row["boxes"].shape == (*count, 4) and _labels(row).shape == count


def _labels(row: Row) -> NDArray[Any]:
    return row.get("labels", np.zeros(row["scores"].shape))


def _compare_detections(actual: Row, expected: Row, tolerance: float) -> Gap:
    """Pair the detections in any order, then compare every output of the pairs."""
    counts = len(actual["scores"]), len(expected["scores"])
    pairs = _pairs(actual, expected, tolerance)
    for row, other, paired in ((actual, expected, pairs.values()), (expected, actual, pairs.keys())):
        alone = set(range(len(row["scores"]))) - set(paired)
        if alone and not (pairs and _explained_by_ties(alone, row, other, tolerance)):
            return Gap(math.inf, f"{len(pairs)} of {counts[0]} detections match the {counts[1]} expected")

    def picked(row: Row, indices: list[int]) -> Row:
        count = row["scores"].shape
        return {name: array[indices] if array.shape[:1] == count else array for name, array in row.items()}

    return _compare_leaves(picked(actual, list(pairs.values())), picked(expected, list(pairs)))


def _pairs(actual: Row, expected: Row, tolerance: float) -> dict[int, int]:
    """For each expected detection, the nearest free one with its label, if that is near enough."""
    boxes, scores, labels = actual["boxes"], actual["scores"], _labels(actual)
    free = np.ones(len(scores), bool)
    pairs = {}
    # Pairing is generous; the pairs together must then meet the tolerance itself.
    reach = min(10 * tolerance, 0.2)
    for index, (box, score, label) in enumerate(
        zip(expected["boxes"], expected["scores"], _labels(expected), strict=True)
    ):
        distance = np.abs(boxes - box).max(axis=1) / max(np.abs(box).max(), 1e-9)
        distance = np.maximum(distance, np.abs(scores - score) / max(abs(score), 1e-9))
        distance[~free | (labels != label)] = np.inf
        if len(distance) and distance[nearest := int(distance.argmin())] <= reach:
            pairs[index] = nearest
            free[nearest] = False
    return pairs


def _explained_by_ties(alone: set[int], row: Row, other: Row, tolerance: float) -> bool:
    """Whether rounding could have kept these detections out of `other`."""
    scores = row["scores"]
    faintest = min(alone, key=lambda index: scores[index])
    if scores[faintest] < _FAINT_SCORE and scores[faintest] <= scores.min() * (1 + tolerance):
        alone = alone - {faintest}  # it may lie on the score threshold
    return len(alone) <= _TIED_SHARE * len(scores) and all(_tied(i, row, other, tolerance) for i in alone)


def _tied(index: int, row: Row, other: Row, tolerance: float) -> bool:
    """A score equal to that of the other list's last place, or of a box that would suppress this one."""
    box, score = row["boxes"][index], row["scores"][index]
    equal = np.abs(other["scores"] - score) <= tolerance * abs(score)
    rivals = other["boxes"][equal & (_labels(other) == _labels(row)[index])]
    shared = (np.minimum(rivals[:, 2:], box[2:]) - np.maximum(rivals[:, :2], box[:2])).clip(0).prod(axis=1)
    union = (rivals[:, 2:] - rivals[:, :2]).prod(axis=1) + (box[2:] - box[:2]).prod() - shared
    return bool(equal[other["scores"].argmin()] or (shared >= _RIVAL_OVERLAP * union).any())
