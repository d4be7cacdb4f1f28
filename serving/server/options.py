"""The parameters with which a client shapes an answer, for any transport."""

import math
import re
from collections.abc import Mapping
from typing import Any

from torchcrate.serving.errors import RequestError
from torchcrate.serving.tasks.base import Options

_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def options_in(given: Mapping[str, object]) -> Options:
    """Each is a number, or one as text."""
    texts = {name: str(value).strip() for name, value in given.items() if value is not None}
    options: dict[str, Any] = {}
    if top_k := texts.get("top_k"):
        if not ((count := number(top_k)).is_integer() and count >= 1):
            raise RequestError(422, f"top_k is {top_k[:40]!r}. Give a whole number from 1 up.")
        options["top_k"] = int(count)
    if min_score := texts.get("min_score"):
        if not 0 <= (score := number(min_score)) <= 1:
            raise RequestError(422, f"min_score is {min_score[:40]!r}. Give a number from 0 to 1.")
        options["min_score"] = score
    return Options(**options)


def number(text: str) -> float:
    """NaN for anything but a decimal number. In a query, the `+` of an unescaped `1e+00` reads as a space."""
    text = text.replace(" ", "+")
    return float(text) if _NUMBER.fullmatch(text) else math.nan
