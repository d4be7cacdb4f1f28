"""From any of Pillow's modes to 8-bit RGB."""

import io

import numpy as np
from PIL import ExifTags, Image

_WHITE = (255, 255, 255)


def to_rgb(picture: Image.Image, white_level: float | None = None) -> Image.Image:
    """Transparency is laid over white. RGB profiles are ignored, as they were when models were trained."""
    if picture.mode.startswith(("I", "F")):
        picture = _eight_bits(picture, white_level)
    if picture.mode == "CMYK" and (managed := _through_profile(picture)):
        return managed
    if picture.has_transparency_data:
        layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
        canvas = Image.new("RGB", picture.size, _WHITE)
        canvas.paste(layer, mask=layer)
        return canvas
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _eight_bits(picture: Image.Image, white_level: float | None) -> Image.Image:
    """Pillow rescales deep colour itself, but would clip deep grey to white."""
    values = np.array(picture, np.float32)
    hidden = values == picture.info["transparency"] if "transparency" in picture.info else None
    np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    tags = getattr(picture, "tag_v2", {})
    if white_level is not None:
        values *= 255 / white_level
        values += 0.5
    elif picture.mode.startswith("I;16") or (picture.mode, picture.format) == ("I", "PPM"):
        values /= 2 ** (tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 8)
    else:
        # 32-bit and floating-point files do not say what white is: take the first usual range that fits.
        peak = float(values.max())
        values *= 255 / next((white for white in (1, 255, 65535) if peak < white * 1.5), peak)
        values += 0.5
    grey = values.clip(0, 255, out=values).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        grey = 255 - grey
    if hidden is not None:
        grey[hidden] = 255
    return Image.fromarray(grey)


def _through_profile(picture: Image.Image) -> Image.Image | None:
    """Ink values mean little without the press's profile, so use it where the file has a sound one."""
    if not (profile := picture.info.get("icc_profile")):
        return None
    from PIL import ImageCms

    try:
        return ImageCms.profileToProfile(
            picture,
            ImageCms.getOpenProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            outputMode="RGB",
        )
    except (ImageCms.PyCMSError, TypeError):
        return None
