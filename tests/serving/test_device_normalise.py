from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional

from tests.preprocessing.pictures import cat, saved
from tests.serving import folders
from torchcrate.serving import tasks
from torchcrate.serving.errors import ServingError
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.runtimes.base import DEVICE_NORMALISE
from torchcrate.serving.runtimes.pytorch import model as torch_model
from torchcrate.serving.runtimes.pytorch.model import TorchModel

PICTURE = cat((32, 32))
RECIPE = replace(folders.RECIPE, mean=(0.1, 0.4, 0.7), std=(0.2, 0.3, 0.5))


def normalising(recipe):
    """A model that answers with its input."""
    plain = TorchModel(lambda images: images, "cpu", tasks.named("raw"), recipe=recipe)
    return {speed_up.name: speed_up for speed_up in plain.speed_ups()}[DEVICE_NORMALISE].apply(plain)


@pytest.mark.parametrize(
    ("changes", "seen"),
    [
        ({}, PICTURE),
        ({"channels": "bgr", "pixel_scale": 255}, Image.merge("RGB", PICTURE.split()[::-1])),
        ({"channels": "grey", "mean": (0.4,), "std": (0.3,)}, PICTURE.convert("L")),
    ],
)
def test_pixels_become_torchvisions_input_alone_and_beside_a_tensor(changes, seen):
    recipe = replace(RECIPE, **changes)
    expected = functional.normalize(functional.to_tensor(seen) * recipe.pixel_scale, recipe.mean, recipe.std)
    predictor, model = Predictor(folders.info(recipe=recipe)), normalising(recipe)
    predictor.use([DEVICE_NORMALISE])
    pixels = predictor.preprocess(saved(PICTURE, "PNG")).array
    assert pixels.dtype == np.uint8
    for inputs in ([pixels, pixels], [pixels, expected.numpy()]):
        for row in model.run(predictor.stack(inputs)):
            torch.testing.assert_close(torch.from_numpy(*row.values()), expected, atol=1e-3, rtol=1e-5)


def test_a_device_that_normalises_wrongly_fails_the_check(monkeypatch):
    real = torch_model.Normalise
    monkeypatch.setattr(
        torch_model, "Normalise", lambda recipe, on: real(replace(recipe, channels="bgr"), on)
    )
    with pytest.raises(ServingError, match="other values"):
        normalising(RECIPE)


def test_it_is_not_offered_where_padding_is_done_after_normalising():
    with pytest.raises(KeyError):
        normalising(replace(RECIPE, fit="pad", pad_color=None))
