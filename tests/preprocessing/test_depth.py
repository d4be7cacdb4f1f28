import numpy as np
import pytest
from PIL import Image

from tests.preprocessing.pictures import cat, exif, plain, png, png_chunk, saved
from torchcrate.preprocessing.decode import decode, range_warning
from torchcrate.preprocessing.errors import PictureError

STORED = np.random.default_rng(0).integers(0, 4096, (37, 20, 3), np.uint16)
GREY = STORED[..., :1]


def deep_png(values, chunk=b""):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    data = png(values.shape[1], len(values), 16, {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[2]], rows)
    return data[:33] + chunk + data[33:]


def pnm(values, largest):
    return b"P%d 20 37 %d\n" % (5 if values.shape[2] == 1 else 6, largest) + values.astype(">u2").tobytes()


TWELVE_BITS = {
    "grey PNG": (deep_png(GREY), GREY),
    "RGB PNG": (deep_png(STORED), STORED),
    "RGBA PNG": (deep_png(np.dstack([STORED, np.full_like(GREY, 65535)])), STORED),
    "turned PNG": (deep_png(STORED, png_chunk(b"eXIf", exif(6)[6:])), np.rot90(STORED, -1)),
    "TIFF": (saved(Image.fromarray(GREY[..., 0]), "TIFF"), GREY),
    "float TIFF": (saved(Image.fromarray(GREY[..., 0].astype(np.float32)), "TIFF"), GREY),
    "PGM": (pnm(GREY, 65535), GREY),
    "14-bit PGM": (pnm(GREY, 16383), GREY),
}


@pytest.mark.parametrize("name", TWELVE_BITS)
def test_the_white_level_becomes_white(name):
    data, stored = TWELVE_BITS[name]
    assert np.abs(np.asarray(decode(data, white_level=4095)) - stored / 4095 * 255).max() < 0.51


@pytest.mark.parametrize("name", TWELVE_BITS)
def test_a_small_part_of_the_range_gets_a_warning_until_the_level_is_set(name):
    data, _ = TWELVE_BITS[name]
    assert "WHITE_LEVEL" in range_warning(data)
    assert range_warning(data, 4095) is None


def test_a_full_range_and_a_dark_8_bit_picture_get_no_warning():
    for data in (deep_png(STORED * 16), deep_png(GREY * 16), pnm(GREY, 4095), plain((3, 3, 3))):
        assert range_warning(data) is None


@pytest.mark.parametrize("stored", [GREY, STORED], ids=["grey", "colour"])
def test_values_above_the_level_are_white(stored):
    assert np.asarray(decode(deep_png(stored + 4095), white_level=4095)).min() == 255


def test_a_transparent_colour_is_white():
    data = deep_png(STORED, png_chunk(b"tRNS", STORED[0, 0].astype(">u2").tobytes()))
    assert decode(data, white_level=4095).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM"])
@pytest.mark.parametrize("mode", ["RGB", "1"])
def test_an_8_bit_picture_is_left_alone(format, mode):
    data = saved(cat((24, 16)).convert(mode), format)
    assert decode(data, white_level=4095).tobytes() == decode(data).tobytes()


@pytest.mark.parametrize(
    "data", [pnm(STORED, 65535), deep_png(STORED[..., :2])], ids=["PPM", "grey and alpha"]
)
def test_a_deep_picture_whose_low_bits_are_out_of_reach_is_refused(data):
    with pytest.raises(PictureError, match=r"WHITE_LEVEL.*Save it as"):
        decode(data, white_level=4095)
