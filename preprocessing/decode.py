"""From a picture's bytes to upright RGB pixels."""

import io

from PIL import Image, ImageOps

from torchcrate.preprocessing import formats
from torchcrate.preprocessing.errors import PictureError


def decode(data: bytes) -> Image.Image:
    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=formats.OPENED)).convert("RGB")
    except Exception as error:
        raise PictureError(formats.why_unopened(data)) from error
