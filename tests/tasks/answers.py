"""A task's answer for outputs that a test makes up."""

import io
import json

import numpy as np
from PIL import Image

from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.folder import ModelInfo, TensorSpec, Weights
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.tasks.base import EVERYTHING


def recipe(size=(32, 48), fit="stretch", mean=(0, 0, 0), std=(1, 1, 1), **more):
    return Recipe(size, size, "bilinear", mean, std, fit, **more)


def info_of(task, names=("output",), recipe=recipe(), labels=None, precision="fp32", probabilities=False):  # noqa: B008
    outputs = tuple(TensorSpec(name, "float32", (-1,)) for name in names)
    return ModelInfo(
        *("m", "m.onnx", "onnx", "", "cpu", precision, 1, task, recipe, labels),
        *(TensorSpec("input", "float32", (-1, *recipe.shape)), outputs, Weights("none", "")),
        *({}, {}, (), "sample.png", "expected.npz", probabilities),
    )


def png(picture):
    picture.save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def ask(task, model, picture=None, **settings):
    """`model` turns the input into one array, or into several by name."""
    picture = picture or Image.new("RGB", (150, 70))
    prepared = Predictor(info_of(task, **settings)).preprocess(png(picture))
    row = model(prepared.array)
    row = {
        k: np.asarray(v, np.float32) for k, v in (row if isinstance(row, dict) else {"output": row}).items()
    }
    answer = Predictor(info_of(task, tuple(row), **settings)).postprocess(row, prepared, EVERYTHING)
    return json.loads(json.dumps(answer))
