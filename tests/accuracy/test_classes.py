import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from tests.accuracy.sets import by_class, measured, refused, write
from torchcrate.builder.export.accuracy import METRICS
from torchcrate.serving import tasks

LABELS = ("red", "green", "blue")
PICTURES = {
    "a.png": ((250, 200, 0), ["red", "green"]),
    "b.png": ((200, 100, 0), ["green"]),
    "c.png": ((150, 50, 0), ["red"]),
}
# The red pictures are first and third by their scores, and the green ones first and second.
PRECISION = {"red": (1 + 2 / 3) / 2, "green": 1}


def strongest_channel():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.fixture(scope="module")
def tagger(exported):
    return exported(strongest_channel(), LABELS, task="multilabel")


def test_every_metric_that_a_task_names_exists():
    assert {tasks.named(name).metric for name in tasks.TASKS} == {*METRICS, None}


def test_a_lone_score_decides_between_two_folders(exported, tmp_path):
    model = nn.Sequential(*strongest_channel(), nn.Linear(3, 1))
    model[2].weight.data[0], model[2].bias.data[0] = torch.tensor([9.0, -9, 0]), 0
    for name, colour in {"ripe/a": "red", "ripe/b": "green", "unripe/a": "green"}.items():
        write(tmp_path / f"{name}.png", Image.new("RGB", (8, 8), colour))
    named, unnamed = (exported(model, labels, task="classification") for labels in (["ripe"], None))
    assert by_class(measured(named, tmp_path)) == {"ripe": 0.5, "unripe": 1}
    assert by_class(measured(unnamed, tmp_path)) == {"ripe": 0.5, "unripe": 0}
    assert "one score" in refused(exported(model, ["rotten"]), tmp_path)


def test_a_table(tagger, tmp_path):
    for name, (colour, _) in PICTURES.items():
        write(tmp_path / name, Image.new("RGB", (8, 8), colour))
    table = "filename, Green, Unlabeled, red\na.png, 1, 0, 1\nb.png, 1, 0, 0\nc.png, 0, 0, 1\n"
    result = measured(tagger, write(file := tmp_path / "_classes.csv", table).parent)
    assert by_class(result) == pytest.approx(PRECISION) and result["accuracy"] == pytest.approx(11 / 12)
    for old, new, words in (
        ("Green", "gren", "Did you mean green?"),
        ("c.png", "d.png", "does not exist"),
        ("c.png", "b.png", "twice"),
        ("0, 0, 1", "0, 0, -1", "not 0 or 1"),
        (", 0", ", 1", "no class that is in some"),
    ):
        assert words in refused(tagger, write(file, table.replace(old, new)))


def test_a_picture_in_several_folders_has_all_their_classes(tagger, tmp_path):
    for name, (colour, classes) in PICTURES.items():
        for folder in classes:
            write(tmp_path / folder / name, Image.new("RGB", (8, 8), colour))
    result = measured(tagger, tmp_path)
    assert by_class(result) == pytest.approx(PRECISION) and result["total"] == 3


def test_a_picture_has_the_classes_of_its_boxes(tagger, tmp_path):
    for name, (colour, classes) in PICTURES.items():
        write(tmp_path / "images" / name, Image.new("RGB", (8, 8), colour))
        lines = (f"{['green', 'red'].index(each)} .5 .5 1 1" for each in classes)
        write(tmp_path / "labels" / f"{name[0]}.txt", "\n".join(lines))
    file = write(tmp_path / "data.yaml", "val: images\nnames: [green, red]")
    assert by_class(measured(tagger, file)) == pytest.approx(PRECISION)


def test_a_dark_deep_picture_gets_one_warning(exported, tmp_path, said):
    for name in "ab":
        write(tmp_path / "red" / f"{name}.png", Image.fromarray(np.array([[0, 4095]], np.uint16)))
    plain, levelled = (exported(strongest_channel(), LABELS, white_level=level) for level in (None, 4095))
    for export, warnings in ((plain, 1), (plain, 1), (levelled, 0)):  # the second result is cached
        said.clear()
        measured(export, tmp_path)
        assert said.text.count("Set WHITE_LEVEL") == warnings


def test_imagenets_folders_are_matched_by_their_synsets(exported, tmp_path):
    for synset, colour in (("n01440764", "blue"), ("n02123045", "red"), ("n01443537", "red")):
        write(tmp_path / synset / "a.JPEG", Image.new("RGB", (8, 8), colour))
    result = measured(exported(strongest_channel(), ("tabby", "goldfish", "tench")), tmp_path)
    assert by_class(result) == {"n01440764": 1, "n02123045": 1, "n01443537": 0}
