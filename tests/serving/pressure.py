"""Segmenters that cost little to run but have large outputs, and clients that press them."""

import io

import numpy as np

from tests.preprocessing.pictures import cat, saved
from tests.serving import folders
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.tasks import masks

RAW = {"Inference-Header-Content-Length": "0"}


def segmenter(path, classes, side, batch_size):
    shape = f"{side}, {side}]"
    graph = (
        f"wide (float[N, 3, {shape} input) => (float[N, {classes}, {shape} out) {{ out = Conv(input, w) }}"
    )
    weights = np.random.default_rng(0).normal(size=(classes, 3)).astype(np.float32)
    recipe = Recipe(
        **{**vars(folders.RECIPE), "size": (side, side), "resize": (side, side), "fit": "stretch"}
    )
    return folders._write(
        path,
        graph,
        {"w": weights[..., None, None]},
        lambda x: {"out": np.tensordot(weights, x, 1)},
        task="segmentation",
        labels=None,
        recipe=recipe,
        batch_size=batch_size,
    )


def form(count, size):
    return [
        ("f", (f"{index}.jpg", io.BytesIO(data)))
        for data in [saved(cat(size), "JPEG")]
        for index in range(count)
    ]


def assert_all_answered(response, count, size):
    assert response.status_code == 200, response.text
    results = response.json()["results"]
    assert [item["name"] for item in results] == [f"{index}.jpg" for index in range(count)]
    assert [item["error"] for item in results if "error" in item] == []
    assert masks.decoded(results[-1]["mask"]).size == size
