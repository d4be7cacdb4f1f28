"""Pictures deeper than 8 bits. Pillow reads deep grey whole, but only the high byte of deep colour."""

import re
import sys
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from torchcrate.preprocessing.errors import PictureError

_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_deep(picture: Image.Image, data: bytes) -> bool:
    """Ask before the picture is loaded."""
    if picture.mode.startswith(("I", "F")):
        return True
    if picture.format == "AVIF":  # the codec's high_bitdepth flag
        return any(flags[0] & 0x40 for flags in re.findall(rb"(?s)av1C\x81.(.)", data[:65536]))
    if picture.format == "PNG":
        return ";16" in _arguments(picture)[0]
    if picture.format == "PPM":
        return (_largest_in_pnm(picture) or 0) > 255
    return bool(max(getattr(picture, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (8,))) > 8)


def decoded_white(picture: Image.Image, white_level: float | None) -> float | None:
    """Pillow stretches a PGM's stored values to 16 bits. Ask before the picture is loaded."""
    if white_level is not None and (picture.format, picture.mode) == ("PPM", "I"):
        return white_level * 65535 / (_largest_in_pnm(picture) or 65535)
    return white_level


def low_bytes(picture: ImageFile.ImageFile) -> Image.Image:
    """Load a 16-bit colour picture in the other byte order, which gives the bytes that Pillow drops."""
    in_planes = getattr(picture, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2
    layout = picture.format in ("PNG", "TIFF") and _arguments(picture)[0]
    if not layout or in_planes or not re.fullmatch("RGB[AX]?;16[BLN]", layout):
        raise PictureError(
            f"This model has a WHITE_LEVEL, which cannot be applied to this kind of deep {picture.format} "
            "picture. Save it as a 16-bit grey or RGB PNG."
        )
    swapped = layout[:-1] + _OTHER_ORDER[layout[-1]]
    arguments = swapped if picture.format == "PNG" else (swapped, *_arguments(picture)[1:])
    picture.tile = [tile._replace(args=arguments) for tile in picture.tile]
    picture.load()
    return picture


def levelled(high: Image.Image, low: Image.Image, white: float) -> Image.Image:
    """Join the bytes and scale them to 8 bits, in `high`. Alpha keeps its whole range."""
    key = high.info.pop("transparency", None)
    rows = max(1, high.height // 32)  # in strips, to hold few floats at once
    for top in range(0, high.height, rows):
        box = (0, top, high.width, min(top + rows, high.height))
        pixels = np.array(high.crop(box))
        stored = pixels[..., :3] * np.float32(256) + np.asarray(low.crop(box))[..., :3]
        pixels[..., :3] = (stored * (255 / white) + 0.5).clip(0, 255)
        if key is not None:
            pixels[(stored == key).all(axis=2)] = 255
        high.paste(Image.fromarray(pixels), box)
    return high


def _arguments(picture: Any) -> tuple[Any, ...]:
    """What Pillow will give its decoder. The first is how the samples are stored."""
    arguments = picture.tile[0].args
    return arguments if isinstance(arguments, tuple) else (arguments,)


def _largest_in_pnm(picture: Any) -> int | None:
    """The header's largest value, where Pillow rescales by it."""
    last = _arguments(picture)[-1]
    return last if picture.tile[0].codec_name != "raw" and isinstance(last, int) else None
