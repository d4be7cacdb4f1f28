"""What a client asks of an answer: its parameters, and its media type."""

import math
import re
from collections.abc import Mapping
from typing import Any

from torchcrate.serving.errors import RequestError
from torchcrate.serving.tasks.base import Options

_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def options_in(given: Mapping[str, str]) -> Options:
    options: dict[str, Any] = {}
    if top_k := given.get("top_k", "").strip():
        if not ((count := _number(top_k)).is_integer() and count >= 1):
            raise RequestError(422, f"top_k is {top_k[:40]!r}. Give a whole number from 1 up.")
        options["top_k"] = int(count)
    if min_score := given.get("min_score", "").strip():
        if not 0 <= (score := _number(min_score)) <= 1:
            raise RequestError(422, f"min_score is {min_score[:40]!r}. Give a number from 0 to 1.")
        options["min_score"] = score
    return Options(**options)


def prefers_png(accept: str) -> bool:
    """Whether an Accept header ranks PNG above JSON. At equal weight, the more exact range wins."""
    weights = {}
    for offer in accept.lower().replace(" ", "").split(","):
        kind, *parameters = offer.split(";")
        weights[kind] = next((_number(text[2:]) for text in parameters if text.startswith("q=")), 1.0)

    def rank(*ranges: str) -> tuple[float, int]:
        return next(((weights[kind], -index) for index, kind in enumerate(ranges) if kind in weights), (0, 0))

    png = rank("image/png", "image/*", "*/*")
    return png[0] > 0 and png > rank("application/json", "application/*", "*/*")


def _number(text: str) -> float:
    """NaN for anything but a decimal number. In a query, the `+` of an unescaped `1e+00` reads as a space."""
    text = text.replace(" ", "+")
    return float(text) if _NUMBER.fullmatch(text) else math.nan
