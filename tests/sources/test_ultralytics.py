"""Ultralytics' files give the answers of its own `predict(rect=False)`."""

import json
import os
import sys
import zipfile
from pathlib import Path
from unittest import mock

import httpx
import pytest
import torch

from tests.image.support import remove
from tests.released.support import started
from tests.sources import yolos
from tests.sources.support import identity, loaded, notes, refusal
from tests.sources.yolos import NAMES, PHOTOGRAPHS, assert_same_answer, predicted, saved, seeded, tiny
from tests.support import torchcrate
from torchcrate.builder.export.cached import export_model
from torchcrate.builder.image.engine.docker_api import connect
from torchcrate.builder.image.layer_contents import packages_for
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.serving import runtimes
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.tasks.base import Options

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")]
SIZE = 96


@pytest.fixture(autouse=True, scope="module")
def own_threads():
    """Ultralytics sets their number for the process."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yolos")
    both_heads = seeded(tiny("Detect", end2end=True), SIZE)
    both_heads.end2end = True
    models = {
        "detect": seeded(tiny("Detect"), SIZE),
        "end_to_end": both_heads.fuse(verbose=False),  # which drops the head that needs NMS
        "classify": seeded(tiny("Classify"), SIZE, "ClassificationModel"),
    }
    return {name: saved(model, folder / f"{name}.pt", SIZE) for name, model in models.items()}


def exported_copy(checkpoint, folder, **options):
    (copy := folder / checkpoint.name).write_bytes(checkpoint.read_bytes())
    return yolos.exported(copy, **options)


def assert_answers_as_ultralytics(path, options=None, **settings):
    export = export_model(ModelSettings(model=str(path), batch_size=2, **settings))
    predictor, model = Predictor(export.folder.info), runtimes.load(export.folder, "cpu")
    batch = [predictor.preprocess(photograph.read_bytes()) for photograph in PHOTOGRAPHS]
    answers = predictor.predict(model, batch, Options(top_k=len(NAMES)))
    for photograph, answer in zip(PHOTOGRAPHS, answers, strict=True):
        assert_same_answer(answer, predicted(path, photograph, **options or {}))
    return export


@pytest.mark.parametrize("format", ["torchscript", "onnx"])
@pytest.mark.parametrize("kind", ["detect", "end_to_end", "classify"])
def test_a_checkpoint(kind, format, files, workers_here):
    device = "cpu" if format == "onnx" else "gpu"
    export = assert_answers_as_ultralytics(files[kind], format=format, device=device, allow_pickle=True)
    info = export.folder.info
    assert (info.recipe.size, info.labels) == ((SIZE, SIZE), tuple(NAMES.values()))
    assert info.weights.licence == "AGPL-3.0"
    assert set(export.report["provenance"].values()) == {"checked"}
    assert ("class_logits" in [output.name for output in info.outputs]) == (kind == "detect")
    packages = packages_for(info, "linux/amd64")
    assert ("opencv-python-headless" in packages) == (kind != "classify")
    assert not [name for name in packages if "ultralytics" in name]


def test_another_size(files, workers_here):
    settings = {"image_size": "64x128", "allow_pickle": True}
    assert_answers_as_ultralytics(files["detect"], {"imgsz": [64, 128]}, **settings)
    assert "IMAGE_SIZE=128" in refusal(loaded, files["detect"], image_size=100, allow_pickle=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("detect", {}), ("detect", {"nms": True}), ("end_to_end", {"nms": False}), ("classify", {})],
)
def test_an_exported_file_needs_no_consent(kind, options, files, tmp_path, workers_here):
    path = exported_copy(files[kind], tmp_path, **options)
    export = assert_answers_as_ultralytics(path, {"imgsz": SIZE})
    assert export.report["library"]["name"].startswith("Ultralytics")


def test_an_exported_file_without_the_library(files, tmp_path, monkeypatch):
    path = exported_copy(files["detect"], tmp_path)
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    model = loaded(path)
    assert (model.task, model.labels, model.library) == ("detection", tuple(NAMES.values()), None)
    assert "torchcrate[ultralytics]" in notes(model)
    assert "torchcrate[ultralytics]" in refusal(identity, files["detect"], allow_pickle=True)
    assert "exported for 96" in refusal(loaded, path, image_size=128)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled_without_consent(files, tmp_path):
    content = torch.load(files["detect"], weights_only=False)
    torch.save({"first": Touches(tmp_path / "ran"), **content}, path := tmp_path / "best.pt")
    assert "ALLOW_PICKLE=1" in refusal(loaded, path)
    assert not (tmp_path / "ran").exists()
    loaded(path, allow_pickle=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("head", "kind", "name"),
    [("Segment", "SegmentationModel", "segment"), ("Pose", "PoseModel", "pose"), ("OBB", "OBBModel", "obb")],
)
def test_other_kinds_are_refused_by_name(head, kind, name, tmp_path):
    path = saved(seeded(tiny(head), SIZE, kind), tmp_path / "best.pt", SIZE)
    script = yolos.exported(path)
    for file in (path, script):
        assert f"Ultralytics {name} model" in refusal(identity, file)
    assert loaded(script, task="raw", image_size=SIZE).task == "raw"


def test_a_detector_with_another_head_is_refused(files, tmp_path):
    """RT-DETR's exported file calls its task detect, and has other rows."""
    source = exported_copy(files["detect"], tmp_path)
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path := tmp_path / "other.pt", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            is_metadata = name.endswith("config.txt")
            new.writestr(
                name, json.dumps({**json.loads(data), "head": "RTDETRDecoder"}) if is_metadata else data
            )
    assert "Ultralytics RT-DETR model" in refusal(identity, path)


def test_it_leaves_the_users_folders_alone(files, tmp_path):
    home, work, scratch = (tmp_path / name for name in ("home", "work", "scratch"))
    for folder in (home, work, scratch):
        folder.mkdir()
    # Ultralytics would swap a file of this name for a download.
    (work / "yolov5n.pt").write_bytes(files["detect"].read_bytes())
    for name in [name for name in os.environ if name == "YOLO_CONFIG_DIR" or name.startswith("XDG_")]:
        del os.environ[name]
    words = ("--model", "yolov5n.pt", "--allow-pickle", "--out-dir", tmp_path / "out")
    torchcrate("export", *words, cwd=work, env={"HOME": home, "TMPDIR": scratch})
    assert [*home.iterdir(), *work.iterdir(), *scratch.glob("torchcrate*")] == [work / "yolov5n.pt"]


@pytest.mark.engine
def test_a_container_answers_as_ultralytics(tmp_path):
    path = saved(seeded("yolo11n.yaml", 160), tmp_path / "best.pt", 160)
    words = ("--model", path, "--allow-pickle", "--format", "onnx", "--device", "cpu", "--name", "test-yolo")
    words += ("--out-dir", tmp_path / "out")
    with started("run", *words, "--port", "0", log=tmp_path / "log") as told:
        for photograph in PHOTOGRAPHS:
            answer = httpx.post(f"{told['url']}/predict", content=photograph.read_bytes(), trust_env=False)
            assert_same_answer(answer.json(), predicted(path, photograph))
    remove(connect(), told["image"])
    wheels = [wheel["name"] for wheel in told["wheels"]]
    assert "opencv-python-headless" in wheels
    assert not [name for name in wheels if name.startswith(("ultralytics", "torch"))]
