"""From a picture's bytes to upright RGB pixels."""

import importlib
import io
import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from PIL import Image, ImageFile, UnidentifiedImageError

from torchcrate.preprocessing import colour, depth, formats, metadata
from torchcrate.preprocessing.errors import LimitError, PictureError
from torchcrate.preprocessing.limits import DEFAULT_LIMITS, Limits
from torchcrate.preprocessing.orientation import Turn, turn_of, turned

# Pillow warns of damaged metadata and of large pictures. Both are dealt with here.
warnings.filterwarnings("ignore", module=r"PIL\.")


def decode(
    data: bytes,
    limits: Limits = DEFAULT_LIMITS,
    announce: Callable[[int, int], object] | None = None,
    *,
    white_level: float | None = None,
) -> Image.Image:
    """The first frame, upright, in RGB. `announce` gets the width and height before pixels are read.

    `white_level` is the stored value that is white, if the picture is deeper than 8 bits.
    """
    return turned(*as_stored(data, limits, announce, white_level))


def as_stored(
    data: bytes, limits: Limits, announce: Callable[[int, int], object] | None, white_level: float | None
) -> tuple[Image.Image, Turn]:
    """As `decode`, but with the turn still to be made."""
    return _decode(data, limits, announce, white_level)[:2]


def range_warning(data: bytes, white_level: float | None = None) -> str | None:
    """A sentence, if the picture is deeper than 8 bits and spans at most a quarter of black to white."""
    picture, _, is_deep = _decode(data, DEFAULT_LIMITS, None, white_level)
    if not is_deep:
        return None
    used = [index % 256 for index, count in enumerate(picture.histogram()) if count]
    if max(used) - min(used) > 64:
        return None
    return (
        f"The picture is deeper than 8 bits and uses only the part from {min(used) / 255:.0%} to "
        f"{max(used) / 255:.0%} of its range, so the model sees little contrast. "
        "Set WHITE_LEVEL to the stored value that is white, such as 4095 for a 12-bit camera."
    )


def _decode(
    data: bytes, limits: Limits, announce: Callable[[int, int], object] | None, white_level: float | None
) -> tuple[Image.Image, Turn, bool]:
    """The picture, its turn, and whether its file is deeper than 8 bits."""
    reason = ""
    for candidate in itertools.chain([data], metadata.stripped(data)):
        try:
            with _decoder_errors():
                picture: Image.Image = _open(candidate, limits)
            if announce:
                announce(*picture.size)
                announce = None
            with _decoder_errors():
                is_deep = depth.is_deep(picture, candidate)
                white = depth.decoded_white(picture, white_level) if is_deep else None
                deep_colour = white is not None and not picture.mode.startswith(("I", "F"))
                low_bytes = depth.low_bytes(_open(candidate, limits)) if deep_colour else None
                picture.load()
                turn = turn_of(picture)
                # Rebinding frees each stage's pixels as soon as the next exists.
                if white is not None and low_bytes is not None:
                    picture, low_bytes = depth.levelled(picture, low_bytes, white), None
                return colour.to_rgb(picture, white), turn, is_deep
        except _Unreadable as error:
            reason = reason or str(error)
    if reason and formats.is_listed(data):
        raise PictureError(f"The picture is damaged or cut short: {reason}.")
    raise PictureError(formats.why_unopened(data))


class _Unreadable(Exception):
    """Holds the decoder's own words, if it has any of use."""


@contextmanager
def _decoder_errors() -> Iterator[None]:
    """Decoders raise a dozen types of error on damaged files."""
    try:
        yield
    except (PictureError, MemoryError):
        raise
    except Exception as error:
        raise _Unreadable("" if isinstance(error, UnidentifiedImageError) else str(error)[:200]) from None


def _open(data: bytes, limits: Limits) -> ImageFile.ImageFile:
    try:
        picture: ImageFile.ImageFile
        if decoder := formats.heic_decoder(data):
            # It turns the pixels upright, and resets the EXIF orientation.
            picture = importlib.import_module(decoder).HeifImageFile(io.BytesIO(data))
        else:
            picture = Image.open(io.BytesIO(data), formats=formats.OPENED)
    except Image.DecompressionBombError:
        raise LimitError(f"The picture has more than {limits.pixels:,} pixels. Scale it down.") from None
    limits.check(*picture.size)
    # In one piece: after each, the decoder would queue for the interpreter's lock.
    picture.decodermaxblock = len(data)
    return picture
