"""The one preprocessing that export, self-check and server share."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchcrate.preprocessing.decode import decode
from torchcrate.preprocessing.errors import LimitError
from torchcrate.preprocessing.geometry import Layout, lay_out
from torchcrate.preprocessing.limits import DEFAULT_LIMITS, Limits
from torchcrate.preprocessing.recipe import Placement, Recipe
from torchcrate.preprocessing.resize import resized

# Pillow holds 4 bytes per pixel. The costliest decoders (WebP, AVIF) hold four copies and their own planes.
_DECODE_BYTES_PER_PIXEL = 20


@dataclass(frozen=True)
class Prepared:
    array: NDArray[np.float32]  # normalised, (3, height, width)
    placement: Placement


def prepare(
    data: bytes,
    recipe: Recipe,
    limits: Limits = DEFAULT_LIMITS,
    reserve: Callable[[int], object] | None = None,
    *,
    exact: bool = False,
) -> Prepared:
    """Give what torchvision's transforms give for the upright picture, or raise `PictureError`.

    `reserve` is told the most bytes of memory that the work can take, before it takes them. It may wait.
    `exact` gives the same bits on every machine, which a stored proof needs, even for a large picture.
    """

    def announce(width: int, height: int) -> None:
        # The orientation is not known yet.
        scaled = max(math.prod(lay_out(size, recipe).scaled) for size in ((height, width), (width, height)))
        if scaled > max(limits.pixels, 4 * math.prod(recipe.resize)):
            raise LimitError(
                f"A {width}x{height} picture is too narrow for this model's input size. Crop it."
            )
        if reserve:
            reserve(max(_DECODE_BYTES_PER_PIXEL * width * height, 8 * (width * height + scaled)))

    picture = decode(data, limits, announce)
    layout = lay_out((picture.height, picture.width), recipe)
    return Prepared(_normalised(_fitted(picture, layout, recipe, exact), recipe), layout.placement)


def _fitted(picture: Image.Image, layout: Layout, recipe: Recipe, exact: bool) -> Image.Image:
    scaled = resized(picture, layout.scaled[::-1], recipe.interpolation, exact)
    top, left = -layout.offset[0], -layout.offset[1]
    return scaled.crop((left, top, left + recipe.size[1], top + recipe.size[0]))  # black beyond its edges


def _normalised(picture: Image.Image, recipe: Recipe) -> NDArray[np.float32]:
    array = np.asarray(picture).transpose(2, 0, 1).astype(np.float32, order="C")
    array /= 255
    array -= np.array(recipe.mean, np.float32).reshape(3, 1, 1)
    array /= np.array(recipe.std, np.float32).reshape(3, 1, 1)
    return array
