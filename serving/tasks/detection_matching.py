"""Compares two lists of detections, which rounding may reorder or cut at another place."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from torchcrate.serving.comparison import Gap, largest_gap
from torchcrate.serving.outputs import Row

_TIED_SHARE = 0.1  # of the detections, at most, may be missing or new
_UNSEEN_SHARE = 0.02  # of them, at most, for a reason that the outputs do not show
_SURE_SCORE = 0.5
_SAME = 1e-4  # a score or a box this close to another is that one
_FAINT_SCORE = 0.25  # above the score threshold of every torchvision detector
_RIVAL_OVERLAP = 0.3  # below the threshold of their non-maximum suppression
_THRESHOLD_STEP = 0.05  # people choose such a threshold as a multiple of this
_NEXT_PIXEL = 1.5
_NUDGED_SHARE, _JUMPED_SHARE = 0.005, 0.001  # of the keypoints may move to the next pixel, or to another peak


def is_well_formed(row: Row) -> bool:
    if not {"boxes", "scores"} <= row.keys():
        return False
    count = row["scores"].shape
    return len(count) == 1 and row["boxes"].shape == (*count, 4) and _labels(row).shape == count


def _labels(row: Row) -> NDArray[Any]:
    return row.get("labels", np.zeros(row["scores"].shape))


def compare(actual: Row, expected: Row, tolerance: float) -> Gap:
    """Pair the detections in any order, then compare every output of the pairs."""
    counts = len(actual["scores"]), len(expected["scores"])
    pairs = _pairs(actual, expected, tolerance)
    if len(pairs) < max(counts):
        sides = _Side.of(actual, pairs.values()), _Side.of(expected, pairs)
        if not (pairs and _explained_by_rounding(*sides, tolerance)):
            return Gap(math.inf, f"{len(pairs)} of {counts[0]} detections match the {counts[1]} expected")

    def picked(row: Row, indices: list[int]) -> Row:
        count = row["scores"].shape
        return {name: array[indices] if array.shape[:1] == count else array for name, array in row.items()}

    got, want = picked(actual, list(pairs.values())), picked(expected, list(pairs))
    return largest_gap(_with_tied_keypoints(got, want, tolerance), want)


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


@dataclass(frozen=True)
class _Side:
    """One of the two lists. `alone` marks the detections without a partner in the other."""

    boxes: NDArray[Any]
    scores: NDArray[Any]
    labels: NDArray[Any]
    alone: NDArray[np.bool_]

    @classmethod
    def of(cls, row: Row, paired: Iterable[int]) -> Self:
        alone = np.ones(len(row["scores"]), bool)
        alone[list(paired)] = False
        return cls(row["boxes"], row["scores"], _labels(row), alone)

    def overlaps(self, box: NDArray[Any], label: Any) -> NDArray[Any]:
        """Each box's intersection over union with `box`, or 0 if it has another label."""
        return np.where(self.labels == label, overlaps(self.boxes, box), 0)


def overlaps(boxes: NDArray[Any], box: NDArray[Any]) -> NDArray[Any]:
    """Intersection over union."""
    starts, ends = boxes[:, :2], boxes[:, 2:]
    shared = (np.minimum(ends, box[2:]) - np.maximum(starts, box[:2])).clip(0).prod(axis=1)
    union = (ends - starts).prod(axis=1) + (box[2:] - box[:2]).prod() - shared
    return np.asarray(shared / np.maximum(union, 1e-9))


def _explained_by_rounding(one: _Side, two: _Side, tolerance: float) -> bool:
    """A detector decides by thresholds and cut-offs, and a value that lies on one may fall either way.

    Some decisions leave no trace in the outputs, such as which proposals an R-CNN keeps. So a long list
    may also differ by a detection or two for no visible reason. Other weights would move all the rest.
    """
    unseen = 0
    for side, other in ((one, two), (two, one)):
        alone = sorted(np.flatnonzero(side.alone).tolist(), key=side.scores.__getitem__)
        if alone and _is_faintest(alone[0], side, tolerance):
            del alone[0]
        if len(alone) > _TIED_SHARE * len(side.scores):
            return False
        for index in alone:
            if _is_faintest(index, side, tolerance) or _lost_narrowly(index, side, other, tolerance):
                continue
            if _is_sure(index, side) or _was_altered(index, side, other):
                return False
            unseen += 1
    return unseen <= round(_UNSEEN_SHARE * max(len(one.scores), len(two.scores)))


def _is_faintest(index: int, side: _Side, tolerance: float) -> bool:
    """It may lie on the score threshold."""
    return bool(_FAINT_SCORE > side.scores[index] <= side.scores.min() * (1 + tolerance))


def _lost_narrowly(index: int, side: _Side, other: _Side, tolerance: float) -> bool:
    """Whether `other` shows what kept this detection out of it."""
    score = side.scores[index]
    equal = np.abs(other.scores - score) <= tolerance * abs(score)
    better = other.scores > score
    overlaps = other.overlaps(side.boxes[index], side.labels[index])
    off_step = np.abs(overlaps - _THRESHOLD_STEP * np.round(overlaps / _THRESHOLD_STEP))
    # A rival won a tie, overlaps by just the threshold, or is itself new and must answer for that.
    rivals = equal | (better & ((off_step <= tolerance) | other.alone))
    pushed_out = better.all() and len(other.scores) == len(side.scores)  # of a full list, by a new one
    suppressed = (rivals & (overlaps >= _RIVAL_OVERLAP - _SAME)).any()
    return bool(equal[other.scores.argmin()] or pushed_out or suppressed)


def _is_sure(index: int, side: _Side) -> bool:
    return bool(side.scores[index] >= max(_SURE_SCORE, np.median(side.scores)))


def _was_altered(index: int, side: _Side, other: _Side) -> bool:
    """Whether `other` has it with another label, box or score, which no threshold explains."""
    box, score = side.boxes[index], side.scores[index]
    same_score = np.abs(other.scores - score) <= _SAME * abs(score)
    same_box = np.abs(other.boxes - box).max(axis=1) <= _SAME * np.abs(box).max()
    return bool((other.alone & (same_score | same_box)).any())


def _with_tied_keypoints(got: Row, want: Row, tolerance: float) -> Row:
    """`got`, with the expected values for a few keypoints that rounding may have moved.

    A keypoint is the peak of a heat map, which is first resized to its box's sides, rounded up.
    """
    names = ("keypoints", "keypoints_scores")
    if not all(name in want and got[name].shape == want[name].shape for name in names):
        return got
    points, scores = (got[name].copy() for name in names)
    if points.ndim != 3 or scores.shape != points.shape[:2] or len(points) != len(got["boxes"]):
        return got
    sides = [np.ceil(row["boxes"][:, 2:] - row["boxes"][:, :2]) for row in (got, want)]
    resized = (sides[0] != sides[1]).any(axis=1)
    if resized.sum() <= min(math.ceil(_UNSEEN_SHARE * len(points)), len(points) - 1):
        points[resized], scores[resized] = (want[name][resized] for name in names)
    moves = np.abs(points - want["keypoints"])[..., :2].max(axis=2)
    tied = np.abs(scores - want["keypoints_scores"]) <= tolerance * np.abs(scores).max(initial=0)
    moved = tied & (moves > tolerance * np.abs(want["boxes"]).max(initial=0))
    nudged, jumped = moved & (moves <= _NEXT_PIXEL), moved & (moves > _NEXT_PIXEL)
    if nudged.sum() <= max(1, _NUDGED_SHARE * moves.size) and jumped.sum() <= _JUMPED_SHARE * moves.size:
        points[moved, :2] = want["keypoints"][moved, :2]
    return {**got, "keypoints": points, "keypoints_scores": scores}
