"""Pillow's filters in SIMD. Their weights have fewer bits, which moves a few values in a thousand by a level.

Sizes are (width, height). Pillow rounds after its horizontal pass, and the library would do the vertical one
first, so each pass is a call of its own.
"""

import math

from PIL import Image

from torchcrate.preprocessing.geometry import Box
from torchcrate.preprocessing.orientation import Turn, turned_size
from torchcrate.preprocessing.recipe import Interpolation

try:
    import cykooz_resizer as library
except ImportError:  # it has no wheel for Arm Linux
    library = None

_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}
_WIDEST_RADIUS = 3  # of those filters, in pixels of the smaller picture


def has_filter(kind: Interpolation) -> bool:
    return library is not None and kind in _FILTERS


def resized(picture: Image.Image, size: tuple[int, int], kind: Interpolation) -> Image.Image:
    return _pass(_pass(picture, (size[0], picture.height), kind), size, kind)


def part(
    picture: Image.Image, size: tuple[int, int], kind: Interpolation, box: Box, turn: Turn
) -> Image.Image:
    """`box` of the turned and resized picture. Only the pixels that bear on it are read."""
    if turn is not None:
        # Turning a whole photograph takes several times as long as resizing it, so it is narrowed first.
        height = turned_size(picture.size, turn)[1]
        picture = _pass(picture, turned_size((size[0], height), turn), kind).transpose(turn)
    left, right = (x * picture.width / size[0] for x in box[::2])
    top, bottom = (y * picture.height / size[1] for y in box[1::2])
    reach = _WIDEST_RADIUS * max(picture.height / size[1], 1)
    first, last = max(math.floor(top - reach), 0), min(math.ceil(bottom + reach), picture.height)
    width, height = box[2] - box[0], box[3] - box[1]
    rows = _pass(picture, (width, last - first), kind, (left, first, right, last))
    return _pass(rows, (width, height), kind, (0, top - first, width, bottom - first))


def _pass(
    picture: Image.Image,
    size: tuple[int, int],
    kind: Interpolation,
    source: tuple[float, float, float, float] | None = None,
) -> Image.Image:
    options = library.ResizeOptions(library.ResizeAlg.convolution(library.FilterType[_FILTERS[kind]]))
    if source:
        left, top, right, bottom = source
        options.crop_box = library.CropBox(left, top, right - left, bottom - top)
    result = Image.new(picture.mode, size, None)
    library.Resizer().resize_pil(picture, result, options)
    return result
