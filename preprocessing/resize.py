"""Resizing: as the library that was used in training does it. Sizes are (width, height)."""

import math

import numpy as np
from PIL import Image

from torchcrate.preprocessing import simd_resize, tensor_resize
from torchcrate.preprocessing.geometry import Box
from torchcrate.preprocessing.orientation import Turn, turned, turned_size
from torchcrate.preprocessing.recipe import Interpolation, Recipe, Resizer

# From here on SIMD needs no asking. On smaller pictures it moves more values, and can shift a score by 0.01.
_LARGE_PIXELS = 2_000_000


def can_speed_up(recipe: Recipe) -> bool:
    """Whether `simd` changes anything. The other resizers use SIMD anyway."""
    return recipe.resizer == "pillow" and simd_resize.has_filter(recipe.interpolation)


def resized(
    picture: Image.Image,
    size: tuple[int, int],
    kind: Interpolation,
    exact: bool,
    resizer: Resizer = "pillow",
    *,
    simd: bool = False,
    box: Box | None = None,
    turn: Turn = None,
) -> Image.Image:
    """Turn the picture, resize it and cut out `box`. `simd` asks for SIMD at any size; `exact` forbids it.

    No `draft` and no `reducing_gap`: they change a model's scores.
    """
    box = box or (0, 0, *size)
    has_simd = not exact and simd_resize.has_filter(kind)
    wants_simd = resizer == "pillow" and (simd or math.prod(picture.size) >= _LARGE_PIXELS)
    if has_simd and wants_simd and _is_horizontal_first(turned_size(picture.size, turn), size):
        return simd_resize.part(picture, size, kind, box, turn)
    picture = turned(picture, turn)
    if resizer == "opencv":
        picture = _by_opencv(picture, size, kind)
    elif resizer == "torchvision":
        # torchvision and the SIMD library both took their arithmetic from Pillow-SIMD.
        picture = (simd_resize.resized if has_simd else tensor_resize.resized)(picture, size, kind)
    else:
        # All of it: Pillow's own `box` is rounded to 32 bits, which changes pixels.
        picture = picture.resize(size, Image.Resampling[kind.upper()])
    return picture if box == (0, 0, *size) else picture.crop(box)


def _is_horizontal_first(old: tuple[int, int], new: tuple[int, int]) -> bool:
    """The order of the passes changes a fifth of the values. For a tall picture, Pillow's versions differ."""
    lost_width, lost_height = old[0] - new[0], old[1] - new[1]
    return lost_height <= max(2 * lost_width, 0) and old[1] <= 100 * old[0]


def _by_opencv(picture: Image.Image, size: tuple[int, int], kind: Interpolation) -> Image.Image:
    import cv2  # installed only where `Recipe.requires` names it

    filters = {
        "nearest": cv2.INTER_NEAREST,
        "bilinear": cv2.INTER_LINEAR,
        "bicubic": cv2.INTER_CUBIC,
        "lanczos": cv2.INTER_LANCZOS4,
    }
    return Image.fromarray(cv2.resize(np.asarray(picture), size, interpolation=filters[kind]))
