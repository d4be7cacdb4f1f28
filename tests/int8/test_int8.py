import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from tests.export.making import make, verdict_of
from tests.int8 import colours
from torchcrate.builder import worker
from torchcrate.builder.cli.summary import export_summary
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.export import quantise
from torchcrate.builder.export.cached import export_model
from torchcrate.builder.export.quantise import pictures, search
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.settings.resolve import from_keywords
from torchcrate.builder.workflows.export import verified_export
from torchcrate.serving import runtimes, tasks
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.predictor import Predictor

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_cache", "workers_here")]
ONNX = {"format": "onnx", "device": "cpu"}
every_runtime = pytest.mark.parametrize("runtime", runtimes.names_for("onnx"))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return colours.pictures(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return make(tmp_path_factory.mktemp("good"), colours.model(), **ONNX)


@pytest.fixture(scope="module")
def one_bad_layer(tmp_path_factory):
    return make(tmp_path_factory.mktemp("bad"), colours.model(ruined=[3]), **ONNX)


def in_int8(fp32, folder, runtime=None, **values):
    fp32 = replace(fp32, folder=ModelFolder(fp32.folder.path, replace(fp32.folder.info, runtime=runtime)))
    settings = ModelSettings(precision="int8", calibrate=folder, **ONNX, **values)
    return quantise.export(settings, lambda _: fp32, software="")


def assert_answers_as_torch(folder, tmp_path):
    predictor, model = Predictor.of(folder), runtimes.load(folder, "cpu")
    for file in colours.pictures(tmp_path / "new", 6, seed=1).rglob("*.png"):
        prepared = predictor.preprocess(file.read_bytes())
        scores = colours.model()(torch.from_numpy(prepared.array[None].copy()))[0].softmax(0)
        best = predictor.predict(model, [prepared])[0]["predictions"][0]
        assert best["index"] == scores.argmax()
        assert best["score"] == pytest.approx(scores.max().item(), abs=0.02)


@every_runtime
def test_a_good_model_passes_and_answers_as_in_fp32(good, photos, runtime, tmp_path):
    made = in_int8(good, photos, runtime)
    found = made.report["int8"]
    assert (found["agreeing"], found["held_out"], found["left_in_fp32"]) == (60, 60, [])
    assert found["runtime"] == runtimes.named(runtime).title
    assert_answers_as_torch(made.folder, tmp_path)

    graph = onnx.load(made.folder.model_file).graph
    assert "BatchNormalization" not in {node.op_type for node in graph.node}
    stored = [onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer]
    weights = [array.astype(int) for array in stored if array.dtype == np.int8 and array.ndim > 1]
    assert len(weights) == colours.LAYERS + 1
    assert 2 * 255 * max(np.abs(array).max() for array in weights) < 2**15  # AVX2's sum of two products

    text = (made.folder.path / "model.json").read_text()
    assert json.loads(text)["format_version"] > 1  # which 0.1.0 refuses
    assert "per_second" not in text


@every_runtime
def test_the_search_finds_the_layer_that_ruins_a_model(one_bad_layer, photos, runtime, tmp_path):
    made = in_int8(one_bad_layer, photos, runtime)
    assert made.report["int8"]["left_in_fp32"] == ["conv3"]
    assert_answers_as_torch(made.folder, tmp_path)


def test_one_search_does_for_every_runtime_and_batch_size(good, photos, tmp_path, monkeypatch):
    first = in_int8(good, photos).folder
    monkeypatch.delattr(search, "layers_to_leave")
    other = in_int8(make(tmp_path, colours.model(), batch_size=8, **ONNX), photos, "openvino")
    assert (other.folder.info.batch_size, other.report["int8"]["runtime"]) == (8, "OpenVINO")
    assert other.folder.model_file.read_bytes() == first.model_file.read_bytes()


def test_the_gate_refuses_a_ruined_model(photos, tmp_path):
    ruined = make(tmp_path, colours.model(ruined=range(1, colours.LAYERS)), **ONNX)
    with pytest.raises(StepError, match=r"of 60 confident held-out pictures .* below MIN_AGREEMENT=0.95"):
        in_int8(ruined, photos)


def test_the_search_measures_far_fewer_runs_than_there_are_layers():
    measured = []

    def harm(layers):
        measured.append(layers)
        return len({17, 150} & set(layers))

    left_out = search.layers_to_leave(range(200), harm, lambda layers: 1 - harm(layers) / 2, 0.975)
    assert left_out == [17, 150] and len(measured) < 40


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"count": 99}, "scores 99 of its 99 different pictures above 0.5"),
        ({"strength": 0}, r"scores \d\d? of its 120 different pictures above 0.5"),
        ({"colours": [1]}, "60 of CALIBRATE's 60 held-out pictures have the same best class"),
        ({"count": 0}, "holds no pictures"),
    ],
)
def test_pictures_that_would_prove_nothing_are_refused(good, tmp_path, options, words):
    (folder := tmp_path / "photos").mkdir()
    with pytest.raises(InputError, match=words):
        in_int8(good, colours.pictures(folder, **options))


def test_copies_do_not_count(good, tmp_path):
    folder = colours.pictures(tmp_path / "photos", 60)
    for file in list(folder.rglob("*.png")):
        shutil.copyfile(file, file.with_stem(f"copy of {file.stem}"))
        Image.open(file).resize((384, 256)).save(file.with_suffix(".jpg"), quality=90)
    with pytest.raises(InputError, match=r"of its 60 different pictures .* Another 60 look like copies"):
        in_int8(good, folder)


def test_no_held_out_picture_shapes_the_file(good, photos):
    files = sorted(photos.rglob("*.png"))
    split = pictures.split(Predictor.of(good.folder), runtimes.load(good.folder, "cpu"), files, 0.95)
    used = {picture.file for picture in (*split.calibration, *split.search)}
    assert {picture.file for picture in split.held_out} == set(files) - used != set()


def test_a_damaged_picture_is_named(good, tmp_path):
    (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8 nothing")
    with pytest.raises(InputError, match=r"CALIBRATE: .*broken\.jpg"):
        in_int8(good, tmp_path)


def test_the_self_check_fails_for_one_changed_weight_and_for_other_outputs(good, photos, tmp_path):
    folder = ModelFolder.open(shutil.copytree(in_int8(good, photos).folder.path, tmp_path / "copy"))
    assert verdict_of(folder).passed
    model = onnx.load(folder.model_file)
    weights = next(t for t in model.graph.initializer if t.data_type == t.INT8 and len(t.dims) == 4)

    def verdict_with(first_weight, **changes):
        weights.raw_data = bytes([first_weight]) + weights.raw_data[1:]
        onnx.save(model, folder.model_file)
        return verdict_of(ModelFolder(folder.path, replace(folder.info, **changes)))

    assert "is damaged" in verdict_with(63).reason
    assert "differs from the stored one" in verdict_with(32, file_sha256=None).reason


def test_the_cache_follows_the_pictures_content_and_the_bytes_repeat(good, photos, tmp_path, monkeypatch):
    calls, call = [], worker.call
    monkeypatch.setattr(worker, "call", lambda *arguments: calls.append(1) or call(*arguments))
    first = in_int8(good, photos).folder
    moved = shutil.copytree(photos, tmp_path / "moved")
    assert in_int8(good, moved).folder == first and len(calls) == 1

    stricter = in_int8(good, moved, min_agreement="99%").folder
    assert len(calls) == 2
    for file in (first.model_file, *first.companions):
        assert file.read_bytes() == (stricter.path / file.name).read_bytes()

    Image.new("RGB", (48, 32), "red").save(next(moved.rglob("*.png")))
    in_int8(good, moved)
    assert len(calls) == 3


def test_hooks_prepare_the_pictures_and_validate_measures_the_int8_file(tmp_path):
    # The model is sure of these faint pictures only once the hook has strengthened them.
    faint = colours.pictures(tmp_path / "faint")
    for file in faint.rglob("*.png"):
        Image.open(file).point(lambda value: value // 16).save(file)
    (hooks := tmp_path / "mine.py").write_text(
        "def preprocess(picture):\n    return picture.point(lambda value: min(255, value * 16))\n"
        "def postprocess(answer, outputs, picture):\n    return answer\n"
    )
    (labels := tmp_path / "labels.txt").write_text("red\ngreen\nblue")
    settings = from_keywords(
        {"precision": "int8", "calibrate": faint, "validate": faint, "hooks": hooks, "labels": labels, **ONNX}
        | {"image_size": 32, "sample_image": next(faint.rglob("*.png")), "out_dir": tmp_path / "out"}
    )
    made = verified_export(settings, colours.model())
    assert made.folder.info.precision == "int8" and made.report["accuracy"]["correct"] == 120
    rows = dict(export_summary(settings, made))
    assert rows["export"].startswith("the fp32 file: verified") and "60 of 60" in rows["int8"]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"format": "torchscript"}, "Use FORMAT=onnx DEVICE=cpu"),
        ({"device": "gpu"}, "Use FORMAT=onnx DEVICE=cpu"),
        ({"calibrate": None}, "Set CALIBRATE"),
        *(({"task": task}, "no gate") for task in tasks.TASKS if task != "classification"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_the_export(photos, values, words):
    with pytest.raises(InputError, match=words):
        export_model(ModelSettings(**{"precision": "int8", "calibrate": photos, **ONNX, **values}))


def test_a_task_that_only_the_export_shows_is_refused_too(good, photos):
    folder = ModelFolder(good.folder.path, replace(good.folder.info, task="embedding"))
    with pytest.raises(InputError, match="no gate"):
        in_int8(replace(good, folder=folder), photos)


def test_a_single_score_counts_as_yes_or_no():
    best_class = tasks.named("classification").best_class
    assert best_class({"predictions": [{"index": 0, "score": 0.75}]}) == (1, 0.75)
    assert best_class({"predictions": [{"index": 0, "score": 0.25}]}) == (0, 0.75)
