import io

import numpy as np
import pytest
from PIL import Image

from tests.preprocessing.pictures import STORED_AS, cat, exif, saved
from tests.support import CAT
from torchcrate.preprocessing import memory_pool, simd_resize
from torchcrate.preprocessing.decode import decode
from torchcrate.preprocessing.pipeline import prepare
from torchcrate.preprocessing.recipe import Recipe


def cat_of(size):
    file = io.BytesIO()
    Image.open(CAT).resize(size).save(file, "JPEG", quality=95)
    return file.getvalue()


@pytest.fixture(scope="module")
def large():
    return cat_of((2100, 1400))


def in_levels(data, kind, fit="crop", **options):
    recipe = Recipe((224, 224), (235, 235), kind, (0, 0, 0), (1, 1, 1), fit)
    return (prepare(data, recipe, **options).array * 255).round()


@pytest.mark.parametrize("kind", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_a_large_picture_stays_within_a_level_of_pillow(large, kind):
    gap = np.abs(in_levels(large, kind) - in_levels(large, kind, exact=True))
    assert gap.max() <= 1
    assert gap.mean() < 0.01


@pytest.mark.parametrize("fit", ["crop", "stretch", "pad"])
@pytest.mark.parametrize("size", [(1400, 2100), (1080, 1920), (1100, 2100), (1080, 2400), (4000, 600)])
def test_so_does_one_of_any_shape(size, fit):
    data = cat_of(size)
    gap = np.abs(in_levels(data, "bicubic", fit) - in_levels(data, "bicubic", fit, exact=True))
    assert gap.max() <= 1
    assert gap.mean() < 0.01


def test_the_proof_is_the_same_with_and_without_the_library(large, monkeypatch):
    with_it = in_levels(large, "bicubic", exact=True)
    monkeypatch.setattr(simd_resize, "library", None)
    assert np.array_equal(in_levels(large, "bicubic"), with_it)


@pytest.mark.skipif(simd_resize.library is None, reason="there is no SIMD library for this machine")
@pytest.mark.parametrize("kind", ["bilinear", "bicubic", "lanczos"])
def test_simd_stays_close_to_pillow_for_any_size_fit_and_turn(kind):
    random, noise, gaps = np.random.default_rng(0), np.random.default_rng(1), []
    for _ in range(150):
        shape, size, resize = (tuple(random.integers(1, most, 2).tolist()) for most in (100, 50, 50))
        fit = random.choice(["crop", "stretch", "pad", "letterbox"])
        channels, count = [("rgb", 3), ("grey", 1)][random.integers(2)]
        recipe = Recipe(size, resize, kind, (0,) * count, (1,) * count, fit, channels, 255, (9, 99, 199))
        # In noise, a filter that is misplaced or cut short shows at once.
        picture = Image.fromarray(noise.integers(0, 256, (*shape, 3), np.uint8))
        data = saved(picture, exif=exif(int(random.integers(1, 9))))
        fast, exact = prepare(data, recipe, simd=True), prepare(data, recipe, exact=True)
        assert fast.placement == exact.placement
        assert np.array_equal(prepare(data, recipe).array, exact.array)
        assert np.array_equal(prepare(data, recipe, simd=True, exact=True).array, exact.array)
        gaps.append(np.abs(fast.array - exact.array).ravel())
    gap = np.concatenate(gaps)
    assert 0 < gap.max() <= 2
    assert gap.mean() < 0.01


@pytest.mark.parametrize("orientation", STORED_AS)
def test_turning_after_the_first_pass_gives_the_pixels_of_turning_first(orientation):
    picture, recipe = cat(), Recipe((64, 64), (70, 70), "bicubic", (0, 0, 0), (1, 1, 1))
    stored = saved(picture.transpose(STORED_AS[orientation]), compress_level=0, exif=exif(orientation))
    expected = prepare(saved(picture, "BMP"), recipe, simd=True).array
    np.testing.assert_array_equal(prepare(stored, recipe, simd=True).array, expected)


def test_reused_memory_shows_nothing_of_an_earlier_picture():
    whole = saved(cat((1000, 600)), "JPEG")
    ends_early = whole[: len(whole) // 2] + b"\xff\xd9"
    expected = decode(ends_early).tobytes()
    memory_pool.reuse_memory()
    decode(whole)
    before = Image.core.get_stats()
    picture = decode(ends_early)
    assert Image.core.get_stats()["allocated_blocks"] == before["allocated_blocks"]
    assert picture.tobytes() == expected
