"""No command replaces one of its inputs, or a file that the user neither named nor got from torchcrate."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn

import torchcrate
from tests.support import CAT, REPOSITORY
from torchcrate.builder import worker
from torchcrate.builder.cli import cli
from torchcrate.builder.errors import InputError
from torchcrate.builder.image.engine.archive import docker_archive
from torchcrate.builder.image.metadata import MODEL_LABEL
from torchcrate.builder.image.types import Content

TINY = f"{REPOSITORY}/tests/models/tiny.py:classifier"
FOLDER = Path("out/colours_gpu_8_1")
MODEL = FOLDER / "colours_gpu_8_1.pt"
WORDS = ("--model", TINY, "--name", "colours", "--image-size", "8")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, workers_here):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")


@pytest.fixture
def no_slow_work(monkeypatch):
    monkeypatch.setattr(worker, "call", lambda *_: pytest.fail("The model was loaded before the refusal."))


def net(scale):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    model[2].weight.data = scale * torch.eye(3)
    return model.eval()


def export(scale=1, **settings):
    return torchcrate.export(net(scale), name="colours", image_size=8, **settings)


def run(*words):
    if error := CliRunner().invoke(cli, list(map(str, words))).exception:
        raise error


def put(path, text="mine"):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refused(said, action, *arguments, **keywords):
    before = files()
    with pytest.raises(InputError, match=said):
        action(*arguments, **keywords)
    assert files() == before


def scale_of_the_export():
    return torch.jit.load(MODEL)(torch.ones(1, 3, 8, 8))[0, 0].item()


@pytest.mark.parametrize("name", ["model.json", MODEL.name, "sample.png", "expected.npz", "report.json"])
def test_a_file_of_the_users_in_the_output_folder(name):
    put(FOLDER / name, '{"mine": 1}')
    refused(f"{name} is in the way", export)


def test_it_is_named_before_the_export(no_slow_work):
    put(FOLDER / "model.json")
    refused("model.json is in the way", run, "image", *WORDS)


def test_it_is_named_before_the_image_is_built():
    put(FOLDER / "sample.png")
    refused("sample.png is in the way", run, "image", *WORDS)


def test_an_export_replaces_its_own_files_wherever_they_were_moved(tmp_path, monkeypatch):
    Image.open(CAT).convert("RGB").save("cat.jpg")
    export(1, sample_image="cat.jpg", out_dir="elsewhere")
    Path("elsewhere").rename("out")
    monkeypatch.setenv("TORCHCRATE_CACHE", str(tmp_path / "another cache"))
    put(FOLDER / "notes.txt")
    export(2)
    assert scale_of_the_export() == 2
    assert not (FOLDER / "sample.jpg").exists()
    assert (FOLDER / "notes.txt").read_text() == "mine"
    os.truncate(MODEL, 100)
    export(2)
    assert scale_of_the_export() == 2


def test_an_interrupted_export_is_finished_by_the_next(monkeypatch):
    export(1)
    replace = Path.replace

    def interrupted(path, target):
        if target == FOLDER / "model.json":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        export(2)
    export(3)
    assert scale_of_the_export() == 3


def test_a_swapped_model_file_is_the_users():
    other = export(3, out_dir="other").artifact
    export(1)
    shutil.copyfile(other, MODEL)
    refused(f"{MODEL.name} is in the way", export, 1)
    refused(f"{MODEL.name} is in the way", export, 2)
    MODEL.unlink()
    export(2)
    assert scale_of_the_export() == 2


def test_a_folder_from_the_first_release_is_replaced():
    shutil.copytree(REPOSITORY / "tests/fixtures/format-1", FOLDER)
    export(2)
    assert scale_of_the_export() == 2


def test_a_model_swapped_into_a_folder_from_the_first_release_is_the_users():
    shutil.copytree(REPOSITORY / "tests/fixtures/format-1", FOLDER)
    torch.jit.script(net(5)).save(MODEL)
    refused(f"{MODEL.name} is in the way", export, 2)


@pytest.mark.parametrize("link", [None, os.symlink, os.link], ids=["direct", "symbolic", "hard"])
def test_an_export_is_not_replaced_by_one_made_from_it(link):
    export(1)
    if link:
        link(MODEL, "best.pt")
    checkpoint = "best.pt" if link else MODEL
    refused(
        r"inputs \(CHECKPOINT\)",
        torchcrate.export,
        net(1),
        checkpoint=checkpoint,
        name="colours",
        image_size=8,
        method="trace",
    )


def test_a_model_file_is_not_replaced_by_its_own_export():
    FOLDER.mkdir(parents=True)
    torch.jit.script(net(1)).save(MODEL)
    refused(r"inputs \(MODEL\)", run, "export", "--model", MODEL, "--image-size", "8")


def test_the_folders_own_sample_can_be_the_sample():
    export(1)
    export(2, sample_image=FOLDER / "sample.png")
    assert scale_of_the_export() == 2
    assert (FOLDER / "sample.png").read_bytes() == CAT.read_bytes()


@pytest.mark.parametrize(
    "option", ["checkpoint", "labels", "sample-image", "template", "config", "lock-file"]
)
def test_an_archive_replaces_no_input(no_slow_work, option):
    Path("link").symlink_to(put("input", "# mine"))
    refused("one of the command's inputs", run, "save", *WORDS, f"--{option}", "link", "--archive", "input")


def test_an_archive_replaces_no_code_default_settings_or_picture(no_slow_work):
    put("net.py")
    put("torchcrate.yaml", "model: net.py:make\nvalidate: val")
    put("store/cats/1.png")
    Path("val").mkdir()
    Path("val/cats").symlink_to("../store/cats")
    for name, path in {
        "MODEL": "net.py",
        "CONFIG": "torchcrate.yaml",
        "VALIDATE": "store/cats/1.png",
    }.items():
        refused(rf"inputs \({name}\)", run, "save", "--archive", path)


def test_the_default_archive_replaces_only_one_of_ours():
    def archive_with(labels):
        config = json.dumps({"config": {"Labels": labels}}).encode()
        path.write_bytes(b"".join(docker_archive(Content(config, ()))))

    path = put("out/colours_gpu_8_1.tar")
    refused("tar is in the way", run, "save", *WORDS)
    archive_with(None)
    refused("tar is in the way", run, "save", *WORDS)
    archive_with({MODEL_LABEL: "{}"})
    with pytest.raises(torchcrate.StepError, match="engine"):
        run("save", *WORDS)


def test_a_lock_file_replaces_no_input(no_slow_work):
    labels = put("labels.json", '{"format_version": 1, "labels": ["a", "b"]}')
    refused(r"inputs \(LABELS\)", run, "lock", *WORDS, "--labels", labels, "--lock-file", labels)


@pytest.mark.parametrize("path", ["out/colours_tune_8/tune.json", "out/colours_tune_8/tune.png", MODEL])
def test_tune_refuses_before_its_sweep(path):
    put(path, "{}")
    words = ("--batch-size", "2,1", "--format", "torchscript", "--precision", "fp32", "--repeats", "1")
    refused("is in the way", run, "tune", *WORDS, *words)


def test_a_drawing_replaces_only_a_drawing_or_a_named_file():
    export(task="classification")
    mine = put("drawn/cat.png")
    refused("cat.png is in the way", run, "predict", FOLDER, CAT, "--draw", "drawn")
    run("predict", FOLDER, CAT, "--draw", mine)
    run("predict", FOLDER, CAT, "--draw", "drawn")
    shutil.copyfile(CAT, mine)
    refused("cat.png is in the way", run, "predict", FOLDER, CAT, "--draw", "drawn")


def test_a_drawing_replaces_no_input():
    export(task="classification")
    refused("inputs", run, "predict", FOLDER, CAT, "--draw", FOLDER / "sample.png")
    os.link(shutil.copyfile(CAT, "cat.png"), "same.png")
    refused("inputs", run, "predict", FOLDER, "cat.png", "--draw", "same.png")
