import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from torchcrate.preprocessing.pipeline import prepare
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving import tasks
from torchcrate.serving.errors import ServingError
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.tasks import masks
from torchcrate.serving.tasks.base import Options
from torchcrate.serving.tasks.classes import colour
from torchcrate.serving.tasks.drawing import Canvas

BOX = (120, 40, 200, 120)
PICTURE = Image.new("RGB", (320, 160))
PICTURE.paste("white", BOX)


def ask(task, outputs, fit="pad", labels=("ground", "thing", "other"), probabilities=False, **options):
    """`outputs` stands for a model: it is given where the input is white."""
    recipe = Recipe((64, 96), (64, 96), "bilinear", (0, 0, 0), (1, 1, 1), fit)
    PICTURE.save(data := io.BytesIO(), "PNG")
    prepared = prepare(data.getvalue(), recipe)
    row = {name: np.asarray(value) for name, value in outputs(prepared.array[0] > 0.5).items()}
    info = SimpleNamespace(
        task=task,
        labels=labels,
        recipe=recipe,
        probabilities=probabilities,
        hooks=None,
        outputs=[SimpleNamespace(name=name) for name in row],
    )
    return json.loads(json.dumps(Predictor(info).postprocess(row, prepared, Options(**options))))


def overlap(mask):
    mask, truth = np.asarray(mask) > 0, np.asarray(PICTURE)[..., 0] > 0
    return (mask & truth).sum() / (mask | truth).sum()


@pytest.mark.parametrize(
    ("outputs", "probabilities"), [(np.log([0.2, 0.7, 0.1]) + 1000, False), ([0.2, 0.7, 0.1], True)]
)
def test_logits_and_probabilities_give_the_same_scores(outputs, probabilities):
    assert ask("classification", lambda _: {"logits": outputs}, probabilities=probabilities, top_k=2) == {
        "predictions": [
            {"index": 1, "label": "thing", "score": 0.7},
            {"index": 0, "label": "ground", "score": 0.2},
        ]
    }


def test_a_single_logit_without_a_name():
    found = ask("classification", lambda _: {"logits": [np.log(3)]}, labels=None)
    assert found == {"predictions": [{"index": 0, "label": "0", "score": 0.75}]}


def test_no_picture_decides_whether_outputs_are_probabilities():
    def best(outputs, **model):
        return ask("classification", lambda _: {"logits": outputs}, **model)["predictions"][0]["score"]

    def classes(**model):
        found = ask("segmentation", lambda _: {"out": np.full((1, 64, 96), 0.2)}, **model)
        return [each["index"] for each in found["classes"]]

    assert best([0.0, 1.0]) == pytest.approx(np.e / (1 + np.e), abs=1e-5)
    assert best([0.2], probabilities=True) == 0.2
    assert (classes(), classes(probabilities=True)) == ([1], [0])


def test_other_outputs_are_returned_as_they_are():
    outputs = {"embedding": [0.5, -2.0], "count": 3}
    assert ask("raw", lambda _: outputs) == {"outputs": outputs}


def test_nan_is_no_answer():
    with pytest.raises(ServingError, match="NaN"):
        ask("classification", lambda _: {"logits": [np.nan, 1.0]})


def detector(white):
    ys, xs = white.nonzero()
    box = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
    return {
        "boxes": np.array([[1, 1, 9, 9], box], np.float32),
        "labels": [2, 1],
        "scores": [0.01, 0.9],
        "masks": np.stack([~white, white])[:, None].astype(np.float32),
        "keypoints": [[[0, 0, 1]], [[xs.mean() + 0.5, ys.mean() + 0.5, 1]]],
        "keypoints_scores": [[0.0], [4.0]],
    }


@pytest.mark.parametrize("fit", ["pad", "stretch", "crop"])
def test_detections_are_in_the_pictures_own_pixels(fit):
    found = ask("detection", detector, fit)
    (item,) = found["detections"]
    assert (found["size"], item["label"], item["score"]) == ([160, 320], "thing", 0.9)
    assert item["box"] == pytest.approx(BOX, abs=2)
    assert item["keypoints"] == [pytest.approx({"x": 160, "y": 80, "score": 4}, abs=2)]
    whole = Image.new("1", PICTURE.size)
    whole.paste(masks.decoded(item["mask"]["png"]), item["mask"]["box"])
    assert overlap(whole) > 0.9
    assert [each["index"] for each in ask("detection", detector, fit, min_score=0)["detections"]] == [1, 2]


@pytest.mark.parametrize("boxes", [np.zeros((0, 4)), [[0, 50, 20, 60]]])
def test_nothing_or_a_box_in_the_padding_is_no_detection(boxes):
    row = {"boxes": boxes, "labels": [1] * len(boxes), "scores": [0.9] * len(boxes)}
    assert ask("detection", lambda _: row)["detections"] == []


def segmenter(white, classes=3, step=1):
    scores = np.zeros((classes, *white.shape), np.float32)
    scores[-1] = 2 * white - 1
    return {"out": scores[:, ::step, ::step]}


@pytest.mark.parametrize(
    ("fit", "classes", "step"),
    [("pad", 3, 1), ("crop", 3, 1), ("stretch", 3, 2), ("pad", 1, 1), ("pad", 300, 1)],
)
def test_a_mask_covers_the_picture(fit, classes, step):
    found = ask("segmentation", lambda white: segmenter(white, classes, step), fit)
    mask = np.asarray(masks.decoded(found["mask"]))
    assert mask.shape == (160, 320) and overlap(mask) > 0.85
    ground, thing = found["classes"]
    assert (ground["index"], thing["index"]) == (0, max(classes - 1, 1))
    assert thing["pixels"] == (mask == thing["index"]).sum() == 160 * 320 - ground["pixels"]
    assert thing["share"] == pytest.approx(1 / 8, abs=0.01)


def drawn(task, answer):
    tasks.named(task).draw(canvas := Canvas(PICTURE.copy()), answer)
    return canvas.picture


def test_drawing():
    boxes = drawn("detection", found := ask("detection", detector))
    assert boxes.getpixel((int(found["detections"][0]["box"][0]) + 1, 100)) == tuple(colour(1))
    for picture in (boxes, drawn("segmentation", ask("segmentation", segmenter))):
        assert picture.getpixel((140, 100)) != (255, 255, 255)
        assert picture.getpixel((300, 150)) == (0, 0, 0)
