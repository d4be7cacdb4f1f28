"""Shared parts of `Task.compare_answers`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torchcrate.serving.folder import ModelInfo

SCORE_TOLERANCE = 0.01
_SLACK = {"fp32": 1, "fp16": 3}
_MOST_SLACK = 10

Items = Iterable[Mapping[str, Any]]


def slack(info: ModelInfo) -> int:
    """The factor by which the model's precision widens each tolerance."""
    return _SLACK.get(info.precision, _MOST_SLACK)


def without_cause(difference: str) -> str:
    """Some differences end with the likely mistake in an export, which says nothing of two versions."""
    return re.sub(r""", (as after|so) [^'"]+$""", "", difference)


def other_size(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
    got, want = list(actual["size"]), list(expected["size"])
    return None if got == want else f"the sizes differ: the answer's is {got} instead of {want}"


def other_names(actual: Items, expected: Items, info: ModelInfo) -> str | None:
    """Classes are paired by index. A model without labels has no names to compare."""
    names = {item["index"]: item["label"] for item in actual} if info.labels else {}
    for item in expected:
        if (name := names.get(item["index"], item["label"])) != item["label"]:
            cause = "their order" if item["label"] in (info.labels or ()) else "them"
            return (
                f"the class names differ: class {item['index']} is {name!r} instead of {item['label']!r}, "
                f"so the labels have {cause} wrong"
            )
    return None
