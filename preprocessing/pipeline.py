"""The one preprocessing that export, self-check and server share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchcrate.preprocessing.decode import as_stored
from torchcrate.preprocessing.errors import LimitError
from torchcrate.preprocessing.geometry import Layout, lay_out
from torchcrate.preprocessing.limits import DEFAULT_LIMITS, Limits
from torchcrate.preprocessing.orientation import Turn, turned, turned_size
from torchcrate.preprocessing.recipe import Placement, Recipe
from torchcrate.preprocessing.resize import resized

# Pillow holds 4 bytes per pixel. The costliest decoders (WebP, AVIF) hold four copies and their own planes.
DECODE_BYTES_PER_PIXEL = 20


@dataclass(frozen=True)
class Prepared:
    # Normalised float32 of the recipe's shape; or, where that was left to the model, what `normalised` takes.
    array: NDArray[Any]
    placement: Placement


def prepare(
    data: bytes,
    recipe: Recipe,
    limits: Limits = DEFAULT_LIMITS,
    reserve: Callable[[int], object] | None = None,
    *,
    exact: bool = False,
    simd: bool = False,
    normalise: bool = True,
) -> Prepared:
    """Give the recipe's input for the upright picture, or raise `PictureError`.

    `reserve` is told the most bytes of memory that the work can take, before it takes them. It may wait.
    `exact` gives the same bits on every machine, which a stored proof needs, even for a large picture.
    Without it, `simd` resizes a small picture as a large one is resized.
    """
    picture, turn = _stored(data, recipe, limits, reserve)
    return from_picture(picture, recipe, exact=exact, simd=simd, normalise=normalise, turn=turn)


def upright(
    data: bytes, recipe: Recipe, limits: Limits, reserve: Callable[[int], object] | None = None
) -> Image.Image:
    """The first half of `prepare`. It reserves the memory of both."""
    return turned(*_stored(data, recipe, limits, reserve))


def _stored(
    data: bytes, recipe: Recipe, limits: Limits, reserve: Callable[[int], object] | None
) -> tuple[Image.Image, Turn]:
    def announce(width: int, height: int) -> None:
        fitting = fitting_bytes(width, height, recipe, limits)
        if reserve:
            reserve(max(DECODE_BYTES_PER_PIXEL * width * height, fitting))

    return as_stored(data, limits, announce, recipe.white_level)


def fitting_bytes(width: int, height: int, recipe: Recipe, limits: Limits) -> int:
    """The most memory that `from_picture` takes, in either orientation. Raises LimitError."""
    layouts = [lay_out(size, recipe) for size in ((height, width), (width, height))]
    scaled = max(math.prod(layout.scaled) for layout in layouts)
    if scaled > max(limits.pixels, 4 * math.prod(recipe.resize)):
        raise LimitError(f"A {width}x{height} picture is too narrow for this model's input size. Crop it.")
    return max(_fitting_bytes(layout, recipe) for layout in layouts)


def from_picture(
    picture: Image.Image,
    recipe: Recipe,
    *,
    exact: bool = False,
    simd: bool = False,
    normalise: bool = True,
    turn: Turn = None,
) -> Prepared:
    """The second half of `prepare`, for an RGB picture. Padding with zeros needs `normalise`, and gets it."""
    if recipe.channels == "grey":
        picture = picture.convert("L")
    layout = lay_out(turned_size(picture.size, turn)[::-1], recipe)
    size, box = layout.scaled[::-1], layout.visible(recipe.size)
    part = resized(picture, size, recipe.interpolation, exact, recipe.resizer, simd=simd, box=box, turn=turn)
    pixels = np.atleast_3d(np.asarray(_padded(part, layout, recipe)))
    if not normalise and recipe.pad_color is not None:
        return Prepared(pixels, layout.placement)
    array = normalised(pixels, recipe)
    if recipe.pad_color is None:
        _zero_padding(array, layout)
    return Prepared(array, layout.placement)


def _fitting_bytes(layout: Layout, recipe: Recipe) -> int:
    """Each stage is held by Pillow, and twice more on its way to an array. The input ends as floats."""
    between_passes = layout.picture[0] * layout.scaled[1]
    stages = math.prod(layout.picture) + between_passes + math.prod(layout.scaled)
    return 12 * stages + 20 * math.prod(recipe.size)


def _padded(part: Image.Image, layout: Layout, recipe: Recipe) -> Image.Image:
    if part.size == recipe.size[::-1]:
        return part
    fill = recipe.pad_color if recipe.fit in ("pad", "letterbox") else (0, 0, 0)
    canvas = Image.new("RGB", recipe.size[::-1], fill or 0)
    canvas.paste(part, (max(layout.offset[1], 0), max(layout.offset[0], 0)))
    return canvas.convert("L") if recipe.channels == "grey" else canvas


def _zero_padding(array: NDArray[np.float32], layout: Layout) -> None:
    (top, left), (height, width) = layout.offset, layout.scaled
    array[:, : max(top, 0)] = array[:, top + height :] = 0
    array[:, :, : max(left, 0)] = array[:, :, left + width :] = 0


def normalised(pixels: NDArray[np.uint8], recipe: Recipe) -> NDArray[np.float32]:
    """From (height, width, channels), in RGB or grey."""
    planes = pixels.transpose(2, 0, 1)
    array = (planes[::-1] if recipe.channels == "bgr" else planes).astype(np.float32, order="C")
    array /= 255 / recipe.pixel_scale
    array -= np.array(recipe.mean, np.float32).reshape(len(array), 1, 1)
    array /= np.array(recipe.std, np.float32).reshape(len(array), 1, 1)
    return array
