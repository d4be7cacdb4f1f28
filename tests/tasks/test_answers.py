import json

import jsonschema
import numpy as np
import pytest
import torch
from PIL import Image

from tests.tasks.answers import ask, recipe
from torchcrate.preprocessing.errors import LimitError
from torchcrate.serving import tasks
from torchcrate.serving.tasks import image, masks


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def interpolated(values, size, mode):
    return torch.nn.functional.interpolate(torch.from_numpy(values)[None], size, mode=mode)[0].numpy()


def test_multilabel_scores_are_independent():
    answer = ask("multilabel", lambda _: np.log([1, 9, 3]), labels=("a", "b", "c"))
    assert [(item["label"], item["score"]) for item in answer["predictions"]] == [
        ("b", 0.9),
        ("c", 0.75),
        ("a", 0.5),
    ]
    kept = ask("multilabel", lambda _: [0.75, 0.5], probabilities=True)
    assert [item["score"] for item in kept["predictions"]] == [0.75, 0.5]


@pytest.mark.parametrize(
    "outputs",
    [
        [1, -2.5],
        [[[1]], [[-2.5]]],
        {"last_hidden_state": noise(3, 2), "vector": [1, -2.5]},
        {"head": [0, 0, 7], "embedding": [1, -2.5]},
    ],
)
def test_an_embedding_is_the_models_own_vector(outputs):
    assert ask("embedding", lambda _: outputs) == {"embedding": [1, -2.5]}


def test_tokens_are_no_embedding():
    assert not tasks.named("embedding").accepts({"output": noise(1, 5, 8)})


def test_a_depth_map_has_the_pictures_size_however_large_the_output():
    assert ask("image", lambda _: {"predicted_depth": noise(64, 96)})["size"] == [70, 150]


def test_two_unnamed_vectors_are_no_embedding():
    assert not tasks.named("embedding").accepts({"a": noise(1, 4), "b": noise(1, 8)})


@pytest.mark.parametrize(("shape", "first"), [((1, 8), "classification"), ((1, 1, 8, 8), "segmentation")])
def test_the_new_tasks_are_never_the_first_that_fits(shape, first):
    assert next(name for name in tasks.TASKS if tasks.named(name).accepts({"output": noise(*shape)})) == first


@pytest.mark.parametrize("classes", [1, 5, 300])
@pytest.mark.parametrize("size", [(70, 150), (5, 7)])
def test_coarse_scores_are_interpolated_before_the_winner_is_chosen(classes, size):
    scores = noise(classes, 8, 12)
    mask = masks.decoded(ask("segmentation", lambda _: scores, Image.new("RGB", size[::-1]))["mask"])
    large = interpolated(scores, size, "bilinear")
    assert np.mean(np.asarray(mask) != (large.argmax(0) if classes > 1 else large[0] > 0)) < 1e-3


@pytest.mark.parametrize("shape", [(32, 48), (1, 8, 12)])
def test_depth_is_recovered_from_the_png_alone(shape):
    depth = 40 + 10 * noise(*shape)
    answer = ask("image", lambda _: depth)
    jsonschema.validate(answer, tasks.named("image").schema)
    png = masks.decoded(answer["png"])
    low, high = json.loads(png.info["range"])
    assert (answer["size"], answer["range"]) == ([70, 150], [low, high])
    expected = interpolated(depth.reshape(1, *shape[-2:]), (70, 150), "bicubic")[0]
    assert np.abs(low + np.asarray(png) / 65535 * (high - low) - expected).max() < 1e-3


def test_a_faint_matte_is_not_stretched():
    answer = ask("image", lambda x: 0.25 + 0 * x[:1], probabilities=True)
    assert answer["range"] == [0, 1]
    assert np.unique(masks.decoded(answer["png"])).tolist() == [16384]


@pytest.mark.parametrize("fit", ["pad", "letterbox"])
@pytest.mark.parametrize("size", [(150, 41), (41, 150)])
def test_padding_is_cut_away(fit, size):
    answer = ask("image", lambda x: 9 * x[:1], Image.new("RGB", size, "white"), recipe=recipe(fit=fit))
    assert answer["size"] == [size[1], size[0]]
    assert np.allclose(image.values_of(answer), 9)
    assert "box" not in answer


def test_a_crop_says_which_part_the_model_saw():
    picture = Image.new("RGB", (96, 32), "white")
    answer = ask("image", lambda x: x, picture, recipe=recipe((32, 32), "crop"))
    assert answer["box"] == [32, 0, 64, 32] == list(masks.decoded(answer["png"]).getbbox())


@pytest.mark.parametrize(
    "units",
    [
        {},
        {"mean": (0.5, 0.4, 0.3), "std": (0.5, 0.2, 0.1)},
        {"channels": "bgr", "pixel_scale": 255, "mean": (104, 117, 123)},
    ],
)
def test_an_enlarged_picture_has_the_inputs_colours(units):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    answer = ask(
        "image", lambda x: x.repeat(2, 1).repeat(2, 2), Image.fromarray(pixels), recipe=recipe(**units)
    )
    assert np.array_equal(masks.decoded(answer["png"]), pixels.repeat(2, 0).repeat(2, 1))
    assert (answer["size"], answer["native_size"], answer["clipped"]) == ([64, 96], [64, 96], 0)


def test_a_grey_picture_keeps_its_contrast():
    grey = recipe(channels="grey", mean=(0.5,), std=(0.25,))
    answer = ask("image", lambda x: x, Image.new("L", (9, 9), 51), recipe=grey)
    assert np.unique(masks.decoded(answer["png"])).tolist() == [51 * 257]


def test_an_answer_says_what_was_lost():
    answer = ask("image", lambda x: (x + np.reshape([2, 0, 0], (3, 1, 1))).repeat(2, 1).repeat(2, 2))
    assert (answer["size"], answer["native_size"]) == ([140, 300], [64, 96])
    assert answer["clipped"] == pytest.approx(1 / 3, abs=1e-5)


def test_a_picture_that_would_grow_too_large_is_refused():
    with pytest.raises(LimitError, match="16 times"):
        ask("image", lambda _: np.zeros((3, 512, 768)), Image.new("RGB", (600, 600)))
