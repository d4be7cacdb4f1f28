import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import models, transforms

from tests.preprocessing.pictures import STORED_AS, cat, exif, plain, png, saved
from torchcrate.preprocessing.errors import LimitError
from torchcrate.preprocessing.pipeline import prepare
from torchcrate.preprocessing.recipe import Recipe

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CAT = cat()

sides = st.integers(1, 70)
sizes = st.tuples(sides, sides)
filters = st.sampled_from(["nearest", "bilinear", "bicubic", "lanczos"])
fits = st.sampled_from(["crop", "stretch", "pad", "letterbox"])


def unnormalised(size, resize, fit):
    return Recipe(size, resize, "bilinear", (0, 0, 0), (1, 1, 1), fit)


def through_torchvision(picture, *steps):
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])(
        picture
    ).numpy()


@pytest.mark.parametrize(
    "weights",
    [
        models.ResNet50_Weights.IMAGENET1K_V1,
        models.ResNet50_Weights.IMAGENET1K_V2,
        models.EfficientNet_B0_Weights.DEFAULT,
        models.EfficientNet_V2_L_Weights.DEFAULT,
        models.Inception_V3_Weights.DEFAULT,
    ],
    ids=str,
)
@pytest.mark.parametrize("picture", [CAT, CAT.transpose(Image.Transpose.ROTATE_90)], ids=["wide", "tall"])
def test_equals_the_transforms_of_torchvisions_weights(weights, picture):
    preset = weights.transforms()
    crop, resize = tuple(preset.crop_size * 2), tuple(preset.resize_size * 2)
    recipe = Recipe(crop, resize, preset.interpolation.value, preset.mean, preset.std)
    np.testing.assert_array_equal(prepare(saved(picture, "BMP"), recipe).array, preset(picture).numpy())


def test_a_phones_photograph_equals_torchvisions(tmp_path):
    tiles = Image.fromarray(np.tile(np.asarray(CAT), (10, 9, 1))[:, :4000])
    tiles.save(tmp_path / "photo.jpg", exif=exif(6))
    with Image.open(tmp_path / "photo.jpg") as stored:
        upright = stored.transpose(Image.Transpose.ROTATE_270)
    expected = through_torchvision(upright, transforms.Resize(256), transforms.CenterCrop(224))
    recipe = Recipe((224, 224), (256, 256), "bilinear", MEAN, STD)
    data = (tmp_path / "photo.jpg").read_bytes()
    np.testing.assert_array_equal(prepare(data, recipe, exact=True).array, expected)
    np.testing.assert_allclose(prepare(data, recipe).array, expected, atol=1.01 / 255 / min(STD))


@given(sizes, sizes, sides, filters)
def test_resize_and_crop_equal_torchvisions_at_any_size(picture_size, size, resize, filter):
    picture = CAT.resize(picture_size)
    steps = transforms.Resize(resize, transforms.InterpolationMode(filter)), transforms.CenterCrop(size)
    prepared = prepare(saved(picture), Recipe(size, (resize, resize), filter, MEAN, STD))
    np.testing.assert_array_equal(prepared.array, through_torchvision(picture, *steps))


@given(sizes, st.none() | sizes, filters)
def test_stretch_equals_torchvisions_resize_and_crop(size, resize, filter):
    picture = CAT.reduce(6)
    resize = resize or size
    steps = transforms.Resize(resize, transforms.InterpolationMode(filter)), transforms.CenterCrop(size)
    expected = through_torchvision(picture, *steps)
    prepared = prepare(saved(picture), Recipe(size, resize, filter, MEAN, STD, "stretch"))
    np.testing.assert_array_equal(prepared.array, expected)


@given(sizes, sizes, sizes, fits, st.sampled_from([1, 6]))
def test_the_placement_says_where_the_picture_lies(picture_size, size, resize, fit, orientation):
    picture = Image.new("RGB", picture_size[::-1], "white")
    stored = picture if orientation == 1 else picture.transpose(STORED_AS[orientation])
    prepared = prepare(saved(stored, exif=exif(orientation)), unnormalised(size, resize, fit))
    array, placement = prepared.array, prepared.placement
    assert (array.shape, array.dtype, array.flags.c_contiguous) == ((3, *size), np.float32, True)
    assert placement.picture_size == picture_size
    inside = [
        (np.arange(side) >= offset) & (np.arange(side) + 0.5 < length * scale + offset)
        for side, length, scale, offset in zip(
            size, picture_size, placement.scale, placement.offset, strict=True
        )
    ]
    np.testing.assert_array_equal(array[0], np.outer(*inside))


@given(sizes, sizes)
def test_a_crop_leaves_no_border(picture_size, size):
    assert prepare(plain("white", picture_size), unnormalised(size, size, "crop")).array.min() == 1


def test_pad_keeps_the_whole_picture_and_its_shape():
    array = prepare(plain("white", (200, 100)), unnormalised((40, 40), (40, 40), "pad")).array
    assert (array[:, :20].min(), array[:, 20:].max()) == (1, 0)


def test_memory_is_asked_for_before_pixels_are_read():
    def refuse(size):
        raise OSError(f"{size} bytes")

    with pytest.raises(OSError, match="240000000 bytes"):
        prepare(png(4000, 3000), unnormalised((8, 8), (8, 8), "crop"), reserve=refuse)


def test_a_sliver_is_not_blown_up_to_gigabytes():
    with pytest.raises(LimitError, match="too narrow"):
        prepare(plain("red", (100, 1)), unnormalised((4096, 4096), (4096, 4096), "crop"))


@pytest.mark.parametrize(("fit", "rows"), [("pad", [0, 1]), ("letterbox", [1, 2])])
@pytest.mark.parametrize(("channels", "fill"), [("rgb", [255, 0, 10]), ("bgr", [10, 0, 255]), ("grey", [77])])
def test_the_pad_color_is_red_green_and_blue_in_any_channels(fit, rows, channels, fill):
    mean, std = (0,) * len(fill), (1,) * len(fill)
    recipe = Recipe((5, 4), (5, 4), "bilinear", mean, std, fit, channels, 255, (255, 0, 10))
    expected = np.zeros(recipe.shape) + np.reshape(fill, (-1, 1, 1))
    expected[:, rows] = 255
    np.testing.assert_array_equal(prepare(plain("white", (40, 20)), recipe).array, expected)
