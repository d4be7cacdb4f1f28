"""Resizing: by Pillow, as in training, or for a large picture by the same filter in SIMD."""

from PIL import Image

from torchcrate.preprocessing.recipe import Interpolation

try:
    import cykooz_resizer as simd
except ImportError:  # it has no wheel for Arm Linux
    simd = None

# SIMD's weights have fewer bits, which moves about one pixel in a thousand by one level. On smaller pictures
# it moves more of them, enough to shift a score by 0.01, and saves little.
_LARGE_PIXELS = 2_000_000
_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}


def resized(picture: Image.Image, size: tuple[int, int], kind: Interpolation, exact: bool) -> Image.Image:
    """`size` is (width, height). No `draft` and no `reducing_gap`: they change a model's scores."""
    if exact or simd is None or kind not in _FILTERS or not _suits_simd(picture, size):
        return picture.resize(size, Image.Resampling[kind.upper()])
    options = simd.ResizeOptions(simd.ResizeAlg.convolution(getattr(simd.FilterType, _FILTERS[kind])))
    # Pillow rounds after its horizontal pass. Alone, this library would do the vertical one first.
    for step in ((size[0], picture.height), size):
        source, picture = picture, Image.new("RGB", step)
        simd.Resizer().resize_pil(source, picture, options)
    return picture


def _suits_simd(picture: Image.Image, size: tuple[int, int]) -> bool:
    # Which pass rounds first changes a fifth of the values, and for a tall picture Pillow's versions differ.
    is_tall = picture.height - size[1] > 2 * (picture.width - size[0]) or picture.height > 100 * picture.width
    return picture.width * picture.height >= _LARGE_PIXELS and not is_tall
