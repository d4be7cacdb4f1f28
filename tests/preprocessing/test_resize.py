import io

import numpy as np
import pytest
from PIL import Image

from tests.support import CAT
from torchcrate.preprocessing import resize
from torchcrate.preprocessing.pipeline import prepare
from torchcrate.preprocessing.recipe import Recipe


@pytest.fixture(scope="module")
def large():
    file = io.BytesIO()
    Image.open(CAT).resize((2100, 1400)).save(file, "JPEG", quality=95)
    return file.getvalue()


def in_levels(data, kind, **options):
    recipe = Recipe((224, 224), (235, 235), kind, (0, 0, 0), (1, 1, 1))
    return (prepare(data, recipe, **options).array * 255).round()


@pytest.mark.parametrize("kind", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_a_large_picture_stays_within_a_level_of_pillow(large, kind):
    gap = np.abs(in_levels(large, kind) - in_levels(large, kind, exact=True))
    assert gap.max() <= 1
    assert gap.mean() < 0.01


def test_the_proof_is_the_same_with_and_without_the_library(large, monkeypatch):
    with_it = in_levels(large, "bicubic", exact=True)
    monkeypatch.setattr(resize, "simd", None)
    assert np.array_equal(in_levels(large, "bicubic"), with_it)
