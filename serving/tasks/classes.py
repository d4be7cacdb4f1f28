"""A class's name and colour."""

import colorsys
from collections.abc import Sequence

Labels = Sequence[str] | None
_GOLDEN_RATIO = 0.618034


def named(index: int, labels: Labels) -> dict[str, int | str]:
    return {"index": index, "label": labels[index] if labels and 0 <= index < len(labels) else str(index)}


def colour(index: int) -> bytes:
    """Red, green and blue. Class 0, usually the background, is black; neighbours lie far apart in hue."""
    channels = colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.8, 0.95 if index else 0)
    return bytes(round(255 * channel) for channel in channels)
