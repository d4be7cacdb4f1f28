import json

import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn

from tests.models import tiny
from tests.sources.support import loaded, refusal
from tests.support import CAT
from torchcrate.builder.cli.predict import predict_command
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.export.accuracy import gate
from torchcrate.builder.export.cached import export_module
from torchcrate.builder.settings.gate import GateSettings
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.serving.runtimes.pytorch.model import TorchModel

pytestmark = pytest.mark.usefixtures("workers_here")


@pytest.fixture
def exported(tmp_path):
    """A model whose class is a picture's strongest channel."""

    def exported(labels="red\ngreen\ndark blue", **settings):
        model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
        model[2].weight.data = torch.eye(3)
        (file := tmp_path / "labels.txt").write_text(labels or "")
        settings = {"image_size": 8, "batch_size": 2, "labels": file if labels else None, **settings}
        return export_module(model, ModelSettings(**settings))

    return exported


@pytest.fixture
def pictures(tmp_path):
    folders = {"Red": ["red", "maroon"], "green": ["lime", "red"], "dark_blue": ["navy"]}
    for name, colours in folders.items():
        (folder := tmp_path / "vál set" / name).mkdir(parents=True)
        for colour in colours:
            Image.new("RGB", (20, 10), colour).save(folder / f"{colour}.JPG")
        (folder / "._red.JPG").write_text("macOS's")
        (folder / "Thumbs.db").write_text("Windows's")
    return folder.parent


def test_accuracy_per_class(exported, pictures, said):
    export = exported()
    assert gate(export, GateSettings()) is None
    found = gate(export, GateSettings(validate=pictures, min_accuracy="80%"))
    assert (found["accuracy"], found["total"]) == (0.8, 5)
    assert {each["index"]: each["accuracy"] for each in found["classes"]} == {0: 1, 1: 0.5, 2: 1}
    assert "50.0%  1 of 2, most often mistaken for red" in said.text
    strict = GateSettings(validate=pictures, min_accuracy=0.81)
    assert "80.0% (4 of 5)" in refusal(gate, export, strict, kind=StepError)
    Image.new("RGB", (20, 10), "lime").save(pictures / "green" / "red.JPG")
    assert gate(export, strict)["accuracy"] == 1


@pytest.mark.parametrize("settings", [{"labels": "dark blue\ngreen\nred"}, {"mean": "1,-1,1"}])
def test_a_wrong_label_order_or_recipe_is_caught(exported, pictures, settings):
    minimum = GateSettings(validate=pictures, min_accuracy=0.5)
    assert "below MIN_ACCURACY" in refusal(gate, exported(**settings), minimum, kind=StepError)


def test_without_labels_folders_count_as_in_imagefolder(exported, pictures):
    found = gate(exported(labels=None), GateSettings(validate=pictures))
    assert [(each["label"], each["index"]) for each in found["classes"]] == [
        ("Red", 0),
        ("dark_blue", 1),
        ("green", 2),
    ]


def test_numbered_folders_count_as_in_imagefolder_too(tmp_path):
    for number in range(12):
        (folder := tmp_path / "val" / str(number)).mkdir(parents=True)
        Image.new("RGB", (8, 8), "red").save(folder / "red.png")
    export = export_module(tiny.classifier(12), ModelSettings(image_size=32, task="classification"))
    found = gate(export, GateSettings(validate=tmp_path / "val"))
    indices = {each["label"]: each["index"] for each in found["classes"]}
    assert (indices["1"], indices["10"], indices["2"]) == (1, 2, 4)


@pytest.mark.parametrize(
    ("classes", "last", "probabilities"),
    [(1, nn.Identity(), False), (1, nn.Sigmoid(), True), (3, nn.Softmax(1), True), (3, nn.Sigmoid(), True)],
)
def test_the_export_decides_whether_scores_are_probabilities(classes, last, probabilities):
    # For any real picture, these logits lie between 0 and 1 themselves.
    head = nn.Linear(3, classes)
    head.weight.data, head.bias.data = torch.eye(classes, 3) / 8, torch.full([classes], 0.5)
    model = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), head, last)
    export = export_module(model, ModelSettings(image_size=8, task="classification", device="cpu"))
    assert export.folder.info.probabilities is probabilities


def test_what_cannot_be_measured(exported, pictures):
    export, settings = exported(), GateSettings(validate=pictures)
    assert "its task, raw, has no accuracy metric" in refusal(
        gate, exported(labels=None, task="raw"), settings
    )
    (pictures / "green" / "broken.png").write_text("no picture")
    assert "broken.png" in refusal(gate, export, settings)
    (pictures / "green").rename(pictures / "gren")
    assert "Did you mean green?" in refusal(gate, export, settings)


def test_an_exported_file_as_model_keeps_its_recipe_and_labels(exported):
    folder = exported(mean=0.1).folder
    model = loaded(folder.model_file)
    assert (model.recipe, model.labels) == (folder.info.recipe, ("red", "green", "dark blue"))


def predict(*arguments):
    result = CliRunner().invoke(predict_command, list(map(str, arguments)))
    return [json.loads(line) for line in result.stdout.splitlines()], result


def test_predict_gives_a_line_a_picture(exported, pictures):
    folder = exported().folder
    (alone,), _ = predict(folder.model_file, pictures / "Red" / "red.JPG", "--top-k", 1)
    assert list(alone) == ["predictions"] and [each["label"] for each in alone["predictions"]] == ["red"]
    files = [
        pictures / "green" / "lime.JPG",
        pictures / "green" / "Thumbs.db",
        pictures / "dark_blue" / "navy.JPG",
    ]
    (green, bad, blue), result = predict(folder.path, *files)
    assert [line["picture"] for line in (green, bad, blue)] == list(map(str, files))
    assert [line["predictions"][0]["index"] for line in (green, blue)] == [1, 2] and "not a picture" in bad[
        "error"
    ]
    assert isinstance(result.exception, InputError)


def test_predict_refuses_a_min_score_that_is_no_number(pictures):
    error = predict(pictures, pictures, "--min-score", "nan")[1].exception
    assert isinstance(error, InputError) and "--min-score" in error.problem


def test_predict_explains_a_model_that_fails(exported, pictures, monkeypatch):
    def fail(model, batch, real=TorchModel.run):
        if batch[0, 0].std() > 0.1:  # the self-check's photograph
            return real(model, batch)
        raise RuntimeError("CUDA out of memory")

    folder = exported().folder
    monkeypatch.setattr(TorchModel, "run", fail)
    error = predict(folder.path, red := pictures / "Red" / "red.JPG")[1].exception
    assert isinstance(error, StepError) and f"{red}: CUDA out of memory" in error.problem


def test_predict_draws(tmp_path):
    folder = export_module(tiny.detector(), ModelSettings(image_size=32)).folder
    (line,), _ = predict(folder.path, CAT, "--draw", drawing := tmp_path / "new" / "cat.png")
    cat = Image.open(CAT).convert("RGB")
    assert line["detections"] and line["size"] == [cat.height, cat.width]
    assert Image.open(drawing).size == cat.size and Image.open(drawing).tobytes() != cat.tobytes()
    predict(folder.path, CAT, drawing, "--draw", tmp_path / "both")
    assert sorted(file.name for file in (tmp_path / "both").iterdir()) == ["cat-2.png", "cat.png"]
    assert "overwrite" in str(predict(folder.path, drawing, "--draw", drawing.parent)[1].exception)
