"""Compares two detectors' answers for one picture, in the picture's pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.tasks import agreement, masks
from torchcrate.serving.tasks.base import Answer, Change, Options
from torchcrate.serving.tasks.detection_matching import overlaps

_Item = dict[str, Any]
_PIXELS, _SHARE_OF_SIDE = 2, 0.004  # a box's side may be off by the larger of these
_FULL_LIST = 100  # detectors keep their best 100 or 300
_TIED_SHARE = 0.1  # of the detections, at most, may be decided the other way by a near tie
_SURE_SCORE, _CLEAR_SCORE = 0.5, 0.25
_RIVAL_OVERLAP = 0.3  # below any threshold of non-maximum suppression
_MASK_SHARE = 0.1  # of a box's pixels, for the mask's edge
_CHANGED_MASK_SHARE = 0.01  # the same, between two versions of a model


def compare(actual: Answer, expected: Answer, info: ModelInfo) -> str | None:
    if found := agreement.other_size(actual, expected):
        return found
    margin, reach = _limits(expected, info)
    ours, theirs = _visible(actual), _visible(expected)
    pairs, missing, extra = _paired(ours, theirs, margin, reach)
    missing = [item for item in missing if item["score"] > _cut_off(actual) + margin]
    extra = [item for item in extra if item["score"] > _cut_off(expected) + margin]
    # A box at the picture's edge may keep a sliver on one side, and no area on the other.
    missing, extra = ([item for item in each if _thickness(item) > reach] for each in (missing, extra))
    for alone, side, other in ((missing, theirs, ours), (extra, ours, theirs)):
        unexplained = [item for item in alone if not _may_be_tied(item, other, margin)]
        if unexplained or len(alone) > _TIED_SHARE * len(side):
            return _described((unexplained or alone)[0], other, margin, reach, is_expected=side is theirs)
    if theirs and not pairs and max(item["score"] for item in theirs) > Options.min_score + margin:
        return _described(theirs[0], ours, margin, reach, is_expected=True)
    mask_share = _MASK_SHARE * agreement.slack(info) ** 0.5
    return agreement.other_names(ours, theirs, info) or _other_extras(pairs, reach, mask_share, _TIED_SHARE)


def change(new: Answer, old: Answer, info: ModelInfo) -> Change:
    """The most by which a score exceeds that of its class in the other list, weighted by their overlap."""
    most = 0.0
    for own, other in ((old, new), (new, old)):
        boxes, scores, indices = _columns(_visible(other))
        for item in _visible(own):
            kept = (scores * overlaps(boxes, item["box"]) * (indices == item["index"])).max(initial=0)
            most = max(most, item["score"] - float(kept))
    return Change(most, _clear_difference(new, old, info))


def _clear_difference(new: Answer, old: Answer, info: ModelInfo) -> str | None:
    """`compare` excuses a tenth of the boxes and keypoints. Between versions, each clear one counts."""
    margin, reach = _limits(old, info)
    ours, theirs = _visible(new), _visible(old)
    pairs, missing, extra = _paired(ours, theirs, margin, reach)
    for alone, other, answer in ((missing, ours, new), (extra, theirs, old)):
        clear = max(_CLEAR_SCORE, _cut_off(answer) + margin)
        for item in alone:
            if item["score"] > clear and _thickness(item) >= 1:
                return _described(item, other, margin, reach, is_expected=answer is new)
    if pairs and (added := pairs[0][0].keys() - pairs[0][1].keys()):
        return f"the detections differ: they now have {' and '.join(sorted(added))}"
    pairs = [pair for pair in pairs if pair[1]["score"] > _CLEAR_SCORE]
    return _other_extras(pairs, reach, _CHANGED_MASK_SHARE * agreement.slack(info), 0)


def _limits(answer: Answer, info: ModelInfo) -> tuple[float, float]:
    """By how much a score, and a box's side, may be off."""
    slack = agreement.slack(info)
    return agreement.SCORE_TOLERANCE * slack, max(_PIXELS, _SHARE_OF_SIDE * max(answer["size"])) * slack


def _visible(answer: Answer) -> list[_Item]:
    """Best first. Some libraries leave boxes that reach beyond the picture."""
    height, width = answer["size"]
    items = (
        {**item, "box": np.clip(np.array(item["box"], float), 0, (width, height, width, height))}
        for item in answer["detections"]
    )
    return sorted((item for item in items if _thickness(item) > 0), key=lambda item: -item["score"])


def _thickness(item: _Item) -> float:
    return float((item["box"][2:] - item["box"][:2]).min())


def _cut_off(answer: Answer) -> float:
    """The score at which this list may end."""
    scores = [item["score"] for item in answer["detections"]]
    return float(max(Options.min_score, min(scores) if len(scores) >= _FULL_LIST else 0))


def _columns(items: Sequence[_Item]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    boxes, scores, indices = (np.array([item[key] for item in items]) for key in ("box", "score", "index"))
    return boxes.reshape(-1, 4), scores, indices


def _paired(
    ours: list[_Item], theirs: list[_Item], margin: float, reach: float
) -> tuple[list[tuple[_Item, _Item]], list[_Item], list[_Item]]:
    """The pairs, then the expected and the actual detections that have no partner."""
    boxes, scores, indices = _columns(ours)
    free = np.ones(len(ours), bool)
    pairs, missing = [], []
    for item in theirs:
        far = np.maximum(
            np.abs(boxes - item["box"]).max(axis=1) / reach, np.abs(scores - item["score"]) / margin
        )
        far[~free | (indices != item["index"])] = np.inf
        if len(far) and far[nearest := int(far.argmin())] <= 1:
            free[nearest] = False
            pairs.append((ours[nearest], item))
        else:
            missing.append(item)
    return pairs, missing, [ours[at] for at in np.flatnonzero(free)]


def _may_be_tied(item: _Item, other: list[_Item], margin: float) -> bool:
    """Whether it is faint, or `other` has a rival that may have suppressed it."""
    boxes, scores, indices = _columns(other)
    overlapping = overlaps(boxes, item["box"]) >= _RIVAL_OVERLAP
    rivals = (indices == item["index"]) & (scores >= item["score"] - margin) & overlapping
    return bool(item["score"] < _SURE_SCORE or rivals.any())


def _described(item: _Item, other: list[_Item], margin: float, reach: float, *, is_expected: bool) -> str:
    """Names what differs in the other list's nearest detection, if that is one thing only."""

    def instead(own: object, others: object) -> str:
        return f"{others} instead of {own}" if is_expected else f"{own} instead of {others}"

    what, place = f"the {item['label']!r}", item["box"].round(1).tolist()
    for each in sorted(other, key=lambda each: np.abs(each["box"] - item["box"]).max()):
        same_box = np.abs(each["box"] - item["box"]).max() <= reach
        same_score, same_class = abs(each["score"] - item["score"]) <= margin, each["index"] == item["index"]
        if same_box and same_class and not same_score:
            scores = instead(f"{item['score']:.3f}", f"{each['score']:.3f}")
            return f"the scores differ: {what} at {place} has {scores}, as after another activation"
        if same_box and same_score and not same_class:
            return f"the classes differ: the box at {place} has class {instead(item['index'], each['index'])}"
        if same_class and same_score and not same_box:
            return f"the boxes differ: {what} is at {instead(place, each['box'].round(1).tolist())}"
    state = "is missing" if is_expected else "should not be there"
    return f"the detections differ: {what} at {place}, with a score of {item['score']:.3f}, {state}"


def _other_extras(
    pairs: list[tuple[_Item, _Item]], reach: float, mask_share: float, moved_share: float
) -> str | None:
    """The masks and keypoints that the expected answer has. A few keypoints may jump to another peak."""
    moved: list[bool] = []
    for got, want in pairs:
        if lacking := next((key for key in ("mask", "keypoints") if key in want and key not in got), None):
            return f"the detections differ: the {want['label']!r} has no {lacking}"
        if "mask" in want and (share := _mask_gap(got["mask"], want["mask"])) > mask_share:
            return f"the masks differ: in {share:.0%} of the box of the {want['label']!r}"
        if len(points := want.get("keypoints", ())) not in (0, len(got.get("keypoints", ()))):
            return f"the keypoints differ: there are {len(got['keypoints'])} instead of {len(points)}"
        for one, two in zip(got.get("keypoints", ()), points, strict=False):
            moved.append(max(abs(one["x"] - two["x"]), abs(one["y"] - two["y"])) > reach)
    if sum(moved) > moved_share * len(moved):
        return f"the keypoints differ: {sum(moved)} of {len(moved)} are more than {reach:.0f} pixels off"
    return None


def _mask_gap(one: _Item, two: _Item) -> float:
    """The share of their common box in which two masks differ, leaving out a pixel along their edges.

    Rounding can give one box a further row or column, which is much of a thin one.
    """
    corners = np.array([one["box"], two["box"]])
    start, end = corners[:, :2].max(axis=0), corners[:, 2:].min(axis=0)
    if (end <= start).any():
        return 0.0
    planes = [
        np.asarray(masks.decoded(mask["png"]).crop((*(start - corner), *(end - corner))), bool)
        for mask, corner in zip((one, two), corners[:, :2], strict=True)
    ]
    return masks.share_off_edges(planes[0], planes[1], 1)
