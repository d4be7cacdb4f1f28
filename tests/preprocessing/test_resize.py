import io

import numpy as np
import pytest
from PIL import Image

from tests.support import CAT
from torchcrate.preprocessing import resize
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
    monkeypatch.setattr(resize, "simd", None)
    assert np.array_equal(in_levels(large, "bicubic"), with_it)
