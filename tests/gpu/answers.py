"""A server's answers under load, held to the eager model behind torchvision's transforms on the CPU."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision import transforms

from tests.gpu.support import resnet18
from tests.support import CAT
from torchcrate.builder.sources import loading

_TOLERANCE = 0.03  # in a score's logarithm: fp16, TF32 and the SIMD resize stay well within it


def _pictures():
    cat = Image.open(CAT).convert("RGB")
    for picture in (cat, ImageOps.invert(cat), ImageOps.solarize(cat), cat.point(lambda level: level // 3)):
        picture.save(file := io.BytesIO(), "JPEG", quality=90)
        yield file.getvalue()


def _log_scores(pictures):
    loaded = loading.load(resnet18(), {})
    recipe = loaded.recipe
    prepare = transforms.Compose(
        [
            transforms.Resize(recipe.resize[0], transforms.InterpolationMode(recipe.interpolation)),
            transforms.CenterCrop(recipe.size),
            transforms.ToTensor(),
            transforms.Normalize(recipe.mean, recipe.std),
        ]
    )
    with torch.no_grad():
        batch = torch.stack([prepare(Image.open(io.BytesIO(picture))) for picture in pictures])
        return loaded.module(batch).log_softmax(1).numpy()


def assert_right_answers(server):
    """Different pictures share batches, so an answer that goes to the wrong client shows too."""
    pictures = list(_pictures())
    expected = _log_scores(pictures)
    http = server.http
    asked = list(range(len(pictures))) * 16
    with ThreadPoolExecutor(16) as clients:
        responses = list(clients.map(lambda which: http.post("/predict", content=pictures[which]), asked))
    for which, response in zip(asked, responses, strict=True):
        assert response.status_code == 200, response.text
        best = response.json()["predictions"]
        given, classes = np.log([item["score"] for item in best]), [item["index"] for item in best]
        gaps = np.abs(expected[:, classes] - given).max(axis=1)
        assert list(np.flatnonzero(gaps < _TOLERANCE)) == [which], gaps
        assert given[0] > expected[which].max() - _TOLERANCE
