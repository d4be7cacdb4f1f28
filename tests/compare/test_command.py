"""`compare` on tiny ONNX folders."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from tests.serving import folders
from tests.support import REPOSITORY, call_here
from torchcrate.builder import worker
from torchcrate.builder.cli.compare import compare_command
from torchcrate.builder.errors import InputError
from torchcrate.serving import cpus

BRIGHTER = replace(folders.RECIPE, mean=(0.2, 0.5, 0.5))


@pytest.fixture
def here(workers_here, monkeypatch):
    """The workers' functions run in this process."""
    monkeypatch.setattr(worker, "stream", call_here)
    monkeypatch.setattr(cpus, "limit_libraries", lambda _: None)


@pytest.fixture
def pictures(tmp_path):
    (folder := tmp_path / "pictures" / "deeper").mkdir(parents=True)
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (6, 2, 2, 3), np.uint8)):
        Image.fromarray(pixels).resize((40, 40)).save(folder / f"{number}.png")
    (folder / "notes.txt").write_text("no picture")
    return folder.parent


def run(*arguments, **options):
    return CliRunner().invoke(compare_command, list(map(str, arguments)), **options)


def answers(*arguments, status):
    result = run(*arguments, "--json")
    assert result.exit_code == status, result.exception
    return json.loads(result.stdout)["answers"]


def test_settings_are_shown_and_the_status_is_of_the_weights(tmp_path, here):
    a = folders.classifier(tmp_path / "a")
    b = folders.classifier(tmp_path / "b", recipe=BRIGHTER, labels=folders.LABELS[::-1], task="multilabel")
    for other in (b, b / "model.onnx"):
        result = run(a, other)
        text = " ".join(result.stdout.split())
        assert result.exit_code == 0 and "are the same" not in text
        assert "recipe.mean [0.5, 0.5, 0.5] [0.2, 0.5, 0.5] task classification multilabel" in text
        assert "the same names, 10 in another place labels[0] class 0 <b>café</b>" in text
    told = json.loads(run(a, folders.hooked(tmp_path / "c", "one"), "--json").stdout)
    assert told["identical"] and [each["name"] for each in told["settings"]] == ["hooks"]
    assert "hooks are the same" in run(a, a).stdout
    # Another file in a folder has none of the folder's settings.
    stray = shutil.copy(a / "model.onnx", a / "other.onnx")
    assert "Only the weights were compared" in run(a, stray).stdout
    assert "not one" in run(a, stray, "--pictures", tmp_path).exception.problem


def test_the_largest_changes_are_listed(tmp_path, pictures, here):
    a, b = folders.classifier(tmp_path / "a"), folders.classifier(tmp_path / "b", recipe=BRIGHTER)
    expected = {}
    for file in pictures.rglob("*.png"):
        inputs = (folders.prepare(file.read_bytes(), recipe).array for recipe in (folders.RECIPE, BRIGHTER))
        one, two = (np.exp(folders.logits_of(each)) for each in inputs)
        expected[str(file)] = np.abs(one / one.sum() - two / two.sum()).max()
    found = answers(a, b, "--pictures", pictures, "--show", 2, status=1)
    assert (found["compared"], found["changed"], found["skipped"]) == (6, 6, 1)
    largest = sorted(expected, key=expected.get, reverse=True)[:2]
    assert [(each["picture"], each["amount"]) for each in found["changes"]] == [
        (name, pytest.approx(expected[name], abs=1e-4)) for name in largest
    ]
    assert "4 more" in run(a, b, "--pictures", pictures, "--show", 2).stdout


@pytest.mark.parametrize(
    "change", [{"labels": folders.LABELS[::-1]}, {"labels": None}, {"task": "multilabel"}], ids=str
)
def test_the_same_outputs_can_be_other_answers(tmp_path, pictures, here, change):
    pair = folders.classifier(tmp_path / "a"), folders.classifier(tmp_path / "b", **change)
    for a, b in (pair, pair[::-1]):
        assert answers(a, b, "--pictures", pictures, status=1)["changed"] == 6


def test_only_another_precision_widens_the_tolerance(tmp_path, pictures, here):
    nudged = replace(folders.RECIPE, mean=(0.48, 0.5, 0.5))
    a, b = (
        folders.classifier(tmp_path / "a"),
        folders.classifier(tmp_path / "b", recipe=nudged, precision="int8"),
    )
    found = answers(a, b, "--pictures", pictures, status=0)
    assert found["tolerance"] == "int8" and 0.01 < found["largest_within_tolerance"] < 0.1
    answers(folders.classifier(tmp_path / "c", precision="int8"), b, "--pictures", pictures, status=1)


@pytest.mark.parametrize("task", ["classification", "detection", "segmentation", "raw"])
def test_released_folders_agree_across_formats(pictures, here, task):
    released = REPOSITORY / "tests/released/0.1.0/folders"
    pair = released / f"{task}-torchscript", released / f"{task}-onnx"
    assert answers(*pair, "--pictures", pictures, status=0)["compared"] == 6


def test_nothing_to_compare_is_no_pass(tmp_path, pictures, here):
    a = folders.classifier(tmp_path / "a")
    (empty := tmp_path / "empty").mkdir()
    for _ in range(2):
        failure = run(a, a, "--pictures", empty).exception
        assert isinstance(failure, InputError) and "no picture" in failure.problem
        (empty / "notes.txt").write_text("no picture")
    (pictures / os.fsdecode(b"cut \xe9\n.jpg")).write_bytes(b"\xff\xd8\xff")
    result = run(a, a, "--pictures", pictures)
    assert isinstance(result.exception, InputError) and "not complete" in result.exception.problem
    assert "cut" in result.stdout and "differ for 0 of 6" in result.stdout


def test_pictures_is_a_make_argument_and_no_bare_variable(tmp_path, pictures, here):
    a, variables = folders.classifier(tmp_path / "a"), {"PICTURES": str(pictures)}
    assert "answers" not in json.loads(run(a, a, "--json", env=variables).stdout)
    variables["TORCHCRATE_MAKE_ARGUMENTS"] = "A B PICTURES"
    assert json.loads(run(a, a, "--json", env=variables).stdout)["answers"]["identical"] == 6


def test_hooks_of_one_name_do_not_meet(tmp_path, pictures):
    """In real workers. Each hook finds its own module by name, as pickle and dataclasses do."""
    code = """
import enum, sys
class Version(enum.IntEnum):
    THIS = {}
def postprocess(answer, outputs, picture):
    if Version.THIS == 2 and picture.width == 7:
        raise ValueError("too narrow")
    return {{"version": sys.modules[__name__].Version.THIS if picture.width == 9 else 0}}
"""
    for width in (7, 9):
        Image.new("RGB", (width, 8)).save(pictures / f"{width}.png")
    a, b = (folders.hooked(tmp_path / str(version), code.format(version)) for version in (1, 2))
    found = answers(a, b, "--pictures", pictures, status=1)
    assert found["identical"] == 6
    assert [each["difference"] for each in found["changes"]] == [
        "only B fails: hooks.py:7: postprocess raised ValueError: too narrow.",
        "result['version'] is 2 instead of 1",
    ]
