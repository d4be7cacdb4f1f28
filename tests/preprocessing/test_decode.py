import itertools
import struct
import subprocess
import sys
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from tests.preprocessing.pictures import HEIC, STORED_AS, cat, exif, plain, png, png_chunk, saved
from torchcrate.preprocessing.decode import decode
from torchcrate.preprocessing.errors import LimitError, PictureError
from torchcrate.preprocessing.limits import Limits

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

CAT = cat((90, 60))
GREY = np.asarray(CAT.convert("L"))
LOSSLESS = {"PNG": {}, "TIFF": {}, "BMP": {}, "PPM": {}, "WEBP": {"lossless": True}}
LOSSY = {"JPEG": {"quality": 98, "subsampling": 0}, "AVIF": {"quality": 98, "speed": 10}}
FORMATS = LOSSLESS | LOSSY | {"GIF": {}}


def distance(data, expected=CAT):
    """The mean difference in levels. The cat is 25 from its mirror image."""
    picture = decode(data)
    assert (picture.mode, picture.size) == ("RGB", expected.size)
    return np.abs(np.asarray(picture, int) - np.asarray(expected.convert("RGB"), int)).mean()


@pytest.mark.parametrize("format", FORMATS)
def test_listed_formats(format):
    assert distance(saved(CAT, format, **FORMATS[format])) <= (0 if format in LOSSLESS else 3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_every_orientation_comes_out_upright(format, orientation):
    data = saved(CAT.transpose(STORED_AS[orientation]), format, exif=exif(orientation), **FORMATS[format])
    assert distance(data) <= (0 if format in LOSSLESS else 3)


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *((mode, "PNG") for mode in ("1", "L", "LA", "P", "RGBA")),
        *((mode, "TIFF") for mode in ("1", "L", "P", "PA", "CMYK", "YCbCr")),
        *(("L", format) for format in ("JPEG", "PPM", "BMP", "GIF")),
        ("CMYK", "JPEG"),
    ],
)
def test_modes(mode, format):
    picture = CAT.convert("P").convert(mode) if mode == "PA" else CAT.convert(mode)
    options = {"compression": "tiff_lzw"} if mode == "YCbCr" else FORMATS[format]
    assert distance(saved(picture, format, **options), picture) < 2


def test_progressive_jpeg_equals_baseline():
    assert distance(saved(CAT, "JPEG", progressive=True), decode(saved(CAT, "JPEG"))) == 0


@pytest.mark.parametrize("format", ["GIF", "PNG", "TIFF", "WEBP", "AVIF", "MPO"])
def test_the_first_frame_counts(format):
    later = [Image.new("RGB", CAT.size, "blue")]
    assert distance(saved(CAT, format, save_all=True, append_images=later)) < 6


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_transparency_lies_over_white(format):
    pixels = np.array([[[255, 0, 0, 255], [0, 0, 0, 128], [9, 9, 9, 0]]], np.uint8)
    picture = decode(saved(Image.fromarray(pixels), format, **FORMATS[format]))
    assert np.asarray(picture).tolist() == [[[255, 0, 0], [127, 127, 127], [255, 255, 255]]]


@pytest.mark.parametrize(
    ("mode", "format", "key"),
    [("P", "GIF", 0), ("P", "PNG", 0), ("L", "PNG", 0), ("I;16", "PNG", 0), ("RGB", "PNG", (0, 0, 0))],
)
def test_a_transparent_colour_is_white(mode, format, key):
    assert decode(saved(Image.new(mode, (2, 2)), format, transparency=key)).getpixel((0, 0)) == (
        255,
        255,
        255,
    )


@pytest.mark.parametrize(
    ("dtype", "white", "format"),
    [
        *(("<u2", 65535, format) for format in ("PNG", "TIFF", "PPM")),
        (">u2", 65535, "TIFF"),
        *(("<i4", white, "TIFF") for white in (255, 65535)),
        *(("<f4", white, "TIFF") for white in (1, 255, 65535)),
        ("<f4", 1, "PPM"),
    ],
)
def test_deep_grey_is_rescaled(dtype, white, format):
    deep = Image.fromarray((GREY * (white / 255)).astype(dtype))
    assert distance(saved(deep, format), Image.fromarray(GREY)) == 0


def test_a_dark_16_bit_picture_stays_dark():
    assert decode(saved(Image.new("I;16", (2, 2), 200))).getpixel((0, 0)) == (0, 0, 0)


def test_deep_colour_is_rescaled():
    deep = (np.asarray(CAT, int) * 257).astype(">u2")
    assert distance(png(*CAT.size, depth=16, rows=b"".join(b"\0" + row.tobytes() for row in deep))) == 0
    assert distance(b"P6 90 60 65535\n" + deep.tobytes()) == 0


def test_pnm_with_another_white():
    assert np.asarray(decode(b"P2 3 1 1023\n0 512 1023\n"))[0, :, 0].tolist() == [0, 128, 255]


def grey_press_profile():
    """The smallest CMYK profile: in this press, cyan ink prints a grey of L* = 50."""
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
    ramp = bytes(range(256))
    inks = itertools.product((0, 1), repeat=4)
    lab = b"".join(bytes([0 if black else 128 if cyan else 255, 128, 128]) for cyan, _, _, black in inks)
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + ramp * 4 + lab + ramp * 3
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def test_cmyk_goes_through_its_profile():
    data = saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=grey_press_profile())
    assert decode(data).getpixel((4, 4)) == pytest.approx((119, 119, 119), abs=3)


@pytest.mark.parametrize(
    "profile",
    [b"junk", ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()],
    ids=["junk", "rgb"],
)
def test_cmyk_with_a_useless_profile(profile):
    assert distance(saved(CAT.convert("CMYK"), "TIFF", icc_profile=profile)) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize("damage", [b"junk\0\0\0\x08", b"MM\0*\xff\xff\xff\xff"])
def test_damaged_exif(format, damage):
    tags = Image.Exif()
    tags[0x010F] = "a camera"
    data = saved(CAT, format, exif=tags.tobytes(), **FORMATS[format])
    assert b"MM\0*\0\0\0\x08" in data
    assert distance(data.replace(b"MM\0*\0\0\0\x08", damage)) <= 3


@pytest.mark.parametrize("orientation", [0, 9, 65535])
def test_a_meaningless_orientation(orientation):
    assert distance(saved(CAT, exif=exif(orientation))) == 0


@pytest.mark.parametrize(
    "chunk",
    [
        png_chunk(b"tEXt", b"Author\0someone", intact=False),
        png_chunk(b"iCCP", b"profile\0\x07junk"),
        png_chunk(b"pHYs", b"\0"),
        png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(3_000_000))),
    ],
    ids=["checksum", "profile", "short", "huge"],
)
@pytest.mark.parametrize("at", [33, -12], ids=["before", "after"])
def test_a_damaged_png_chunk_costs_neither_pixels_nor_orientation(chunk, at):
    data = saved(CAT.transpose(STORED_AS[6]), exif=exif(6))
    assert distance(data[:at] + chunk + data[at:]) == 0


@pytest.mark.parametrize(
    "segment", [b"\xe0\0\x07JFIF\0", b"\xe2\0\x0eICC_PROFILE\0", b"\xe2\0\x0aMPF\0junk", b"\xee\0\x07Adobe"]
)
def test_a_damaged_jpeg_segment_costs_neither_pixels_nor_orientation(segment):
    data = saved(CAT.transpose(STORED_AS[6]), "JPEG", exif=exif(6), **FORMATS["JPEG"])
    assert distance(data[:2] + b"\xff" + segment + data[2:]) <= 3


@pytest.mark.parametrize("format", FORMATS)
def test_half_a_file_is_refused(format):
    data = saved(CAT, format, **FORMATS[format])
    with pytest.raises(PictureError, match="damaged"):
        decode(data[: len(data) // 2])


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (HEIC, "HEIC"),
        (b"", "empty"),
        (b"hello", "not a picture"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG"),
        (b"<!DOCTYPE html><title>404</title>", "HTML"),
        (b'{"image": "..."}', "JSON"),
        (b"/9j/4AAQSkZJRg", "base64"),
        (b"\xff\x0a\0\0", "JPEG XL"),
        (saved(CAT, "JPEG2000"), "JPEG 2000"),
        *((saved(CAT, name), name) for name in ("EPS", "PDF", "ICO", "TGA", "PCX", "SGI", "DDS", "QOI")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_refused_by_name(data, name):
    with pytest.raises(PictureError, match=f"{name}.*Use JPEG, PNG"):
        decode(data)


@pytest.mark.parametrize(
    ("size", "reason"),
    [
        ((9000, 9000), "51,000,000"),
        ((60_000, 60_000), "51,000,000"),
        ((1, 101), "100:1"),
        ((10_100, 100), "100:1"),
    ],
)
def test_limits_are_read_from_the_header(size, reason):
    with pytest.raises(LimitError, match=reason):
        decode(png(*size))


def test_a_picture_at_the_limits_passes():
    assert decode(plain("red", (40, 10)), Limits(pixels=400, aspect_ratio=4)).size == (40, 10)


SMALL = [saved(cat((16, 12)), format, exif=exif(6), **options) for format, options in FORMATS.items()]


@settings(max_examples=300)
@given(st.sampled_from(SMALL), st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=4))
def test_any_damage_gives_a_picture_or_a_refusal(data, changes):
    damaged = bytearray(data)
    for at, value in changes:
        damaged[at % len(damaged)] = value
    with suppress(PictureError):
        assert decode(bytes(damaged), Limits(pixels=100_000)).mode == "RGB"


def test_preprocessing_imports_no_torch():
    code = "import sys, torchcrate.preprocessing.pipeline; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
