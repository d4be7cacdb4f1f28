"""Taking a mask from the model's input back to the picture, and writing it as a PNG."""

import base64
import io
import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from torchcrate.preprocessing.geometry import Box
from torchcrate.preprocessing.recipe import Placement

_BYTES_PER_PIXEL = 20
_PNG_START = "iVBORw0KGg"  # in base64


def working_bytes(placement: Placement, input_size: tuple[int, int]) -> int:
    """The most memory that scaling and encoding a mask takes."""
    return _BYTES_PER_PIXEL * max(math.prod(placement.picture_size), math.prod(input_size))


def in_picture(
    mask: NDArray[Any], placement: Placement, input_size: tuple[int, int], box: Box
) -> NDArray[Any]:
    """For each pixel in the picture's `box`, the nearest value of `mask`; 0 where the model saw nothing."""
    left, top, right, bottom = box
    indices = []
    for axis, pixels in enumerate((np.arange(top, bottom), np.arange(left, right))):
        in_input = (pixels + 0.5) * placement.scale[axis] + placement.offset[axis]
        in_mask = np.floor(in_input * mask.shape[axis] / input_size[axis]).astype(np.intp)
        indices.append(np.clip(in_mask + 1, 0, mask.shape[axis] + 1))
    return np.asarray(np.pad(mask, 1).take(indices[0], axis=0).take(indices[1], axis=1))


def share_off_edges(actual: NDArray[Any], expected: NDArray[Any], radius: int) -> float:
    """The share of pixels that differ, other than by an edge that has moved `radius` pixels at most."""
    rows, columns = np.nonzero(actual != expected)
    steps = sorted({0, *(sign * step for sign in (-1, 1) for step in (1, radius // 2, radius))})
    off_edges = 0
    for one, other in ((actual, expected), (expected, actual)):
        values, is_near = one[rows, columns], np.zeros(len(rows), bool)
        for down, across in itertools.product(steps, steps):
            near = (rows + down).clip(0, len(other) - 1), (columns + across).clip(0, other.shape[1] - 1)
            is_near |= other[near] == values
        off_edges = max(off_edges, int(np.count_nonzero(~is_near)))
    return off_edges / actual.size


def encoded(mask: Image.Image, notes: PngImagePlugin.PngInfo | None = None) -> str:
    buffer = io.BytesIO()
    mask.save(buffer, "PNG", compress_level=3, pnginfo=notes)
    return base64.b64encode(buffer.getvalue()).decode()


def is_encoded(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_PNG_START)


def decoded(text: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"])
