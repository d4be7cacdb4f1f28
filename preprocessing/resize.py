"""Resizing: as the library that was used in training does it. Sizes are (width, height)."""

import numpy as np
from PIL import Image

from torchcrate.preprocessing import tensor_resize
from torchcrate.preprocessing.recipe import Interpolation, Resizer

try:
    import cykooz_resizer as simd
except ImportError:  # it has no wheel for Arm Linux
    simd = None

# SIMD's weights have fewer bits, which moves about one pixel in a thousand by one level. On smaller pictures
# it moves more of them, enough to shift a score by 0.01, and saves little.
_LARGE_PIXELS = 2_000_000
_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}


def resized(
    picture: Image.Image, size: tuple[int, int], kind: Interpolation, exact: bool, resizer: Resizer = "pillow"
) -> Image.Image:
    """No `draft` and no `reducing_gap`: they change a model's scores."""
    if resizer == "opencv":
        return _by_opencv(picture, size, kind)
    if resizer == "torchvision":
        # torchvision and the SIMD library both took their arithmetic from Pillow-SIMD.
        if exact or simd is None or kind not in _FILTERS:
            return tensor_resize.resized(picture, size, kind)
        return _by_simd(picture, size, kind)
    if exact or simd is None or kind not in _FILTERS or not _suits_simd(picture, size):
        return picture.resize(size, Image.Resampling[kind.upper()])
    return _by_simd(picture, size, kind)


def _by_opencv(picture: Image.Image, size: tuple[int, int], kind: Interpolation) -> Image.Image:
    import cv2  # installed only where `Recipe.requires` names it

    filters = {
        "nearest": cv2.INTER_NEAREST,
        "bilinear": cv2.INTER_LINEAR,
        "bicubic": cv2.INTER_CUBIC,
        "lanczos": cv2.INTER_LANCZOS4,
    }
    return Image.fromarray(cv2.resize(np.asarray(picture), size, interpolation=filters[kind]))


def _by_simd(picture: Image.Image, size: tuple[int, int], kind: Interpolation) -> Image.Image:
    options = simd.ResizeOptions(simd.ResizeAlg.convolution(getattr(simd.FilterType, _FILTERS[kind])))
    # Pillow rounds after its horizontal pass. Alone, this library would do the vertical one first.
    for step in ((size[0], picture.height), size):
        source, picture = picture, Image.new(picture.mode, step)
        simd.Resizer().resize_pil(source, picture, options)
    return picture


def _suits_simd(picture: Image.Image, size: tuple[int, int]) -> bool:
    # Which pass rounds first changes a fifth of the values, and for a tall picture Pillow's versions differ.
    is_tall = picture.height - size[1] > 2 * (picture.width - size[0]) or picture.height > 100 * picture.width
    return picture.width * picture.height >= _LARGE_PIXELS and not is_tall
