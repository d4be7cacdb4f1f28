"""Taking a mask from the model's input back to the picture, and writing it as a PNG."""

import base64
import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchcrate.preprocessing.recipe import Placement

Box = tuple[int, int, int, int]
_BYTES_PER_PIXEL = 20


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


def encoded(mask: Image.Image) -> str:
    buffer = io.BytesIO()
    mask.save(buffer, "PNG", compress_level=3)
    return base64.b64encode(buffer.getvalue()).decode()


def decoded(text: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"])
