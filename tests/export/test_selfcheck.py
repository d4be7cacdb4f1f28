"""Loading a model folder and replaying its proof."""

import json
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from tests.export.making import make, pictures, verdict_of
from tests.models import tiny
from tests.support import REPOSITORY
from torchcrate.serving import runtimes
from torchcrate.serving.checks import selfcheck
from torchcrate.serving.errors import DeviceError, FolderError
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.runtimes.pytorch import devices

VERSION_1 = REPOSITORY / "tests" / "fixtures" / "format-1"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make(tmp_path_factory.mktemp("original"), tiny.classifier(), batch_size=2).folder


@pytest.fixture
def folder(original, tmp_path):
    return ModelFolder.open(shutil.copytree(original.path, tmp_path / "mödel folder"))


def resave(folder, scale):
    module = torch.jit.load(folder.model_file)
    module.conv.weight.data *= scale
    module.save(str(folder.model_file))


def test_a_file_saved_again_unchanged_passes(folder):
    before = folder.model_file.read_bytes()
    resave(folder, 1)
    assert folder.model_file.read_bytes() != before
    verdict = verdict_of(folder, batch_sizes=[1, 2])
    assert (verdict.passed, verdict.runs, verdict.reason) == (True, 6, None)
    assert len(verdict.prediction["predictions"]) == 5


@pytest.mark.parametrize(("scale", "reason"), [(1.05, "relative error"), (float("nan"), "NaN")])
def test_changed_weights_fail(folder, scale, reason):
    resave(folder, scale)
    verdict = verdict_of(folder)
    assert not verdict.passed
    assert reason in verdict.reason
    json.dumps(asdict(verdict), allow_nan=False)


def test_the_sample_is_preprocessed_anew(folder):
    other = replace(folder.info, recipe=replace(folder.info.recipe, mean=(0.5, 0.5, 0.5)))
    assert "relative error" in verdict_of(ModelFolder(folder.path, other)).reason


def test_the_last_row_of_the_last_run_counts(folder):
    model = runtimes.load(folder, "cpu")
    calls = iter([1, 1, 2])
    drifting = replace(model, module=lambda x: model.module(x) * torch.tensor([[1], [next(calls)]]))
    verdict = selfcheck.check(drifting, folder)
    assert (verdict.passed, verdict.runs) == (False, 3)


@pytest.mark.parametrize("file", ["sample_file", "expected_file"])
def test_a_damaged_proof_fails(folder, file):
    path = getattr(folder, file)
    path.write_bytes(path.read_bytes()[:100])
    verdict = verdict_of(folder)
    assert not verdict.passed
    assert path.name in verdict.reason


def test_a_stored_empty_list_proves_nothing(tmp_path):
    folder = make(tmp_path, tiny.detector(), "detection").folder
    np.savez(folder.expected_file, boxes=np.zeros((0, 4)), labels=np.zeros(0, int), scores=np.zeros(0))
    assert "proves nothing" in verdict_of(folder).reason


def test_a_truncated_or_missing_file_is_named(folder):
    folder.model_file.write_bytes(folder.model_file.read_bytes()[:-200])
    with pytest.raises(FolderError, match=rf"{folder.info.file}.*damaged"):
        runtimes.load(folder, "cpu")
    folder.model_file.unlink()
    with pytest.raises(FolderError, match="missing"):
        runtimes.load(folder, "cpu")


def test_each_speed_up_passes_and_leaves_the_model_before_it_as_it_was(folder):
    first = model = runtimes.load(folder, "cpu")
    batch = pictures(2).numpy()
    before = first.run(batch)[1]["logits"]
    assert [speed_up.name for speed_up in model.speed_ups()][:2] == ["channels-last", "freeze"]
    for speed_up in model.speed_ups():
        model = speed_up.apply(model)
        assert selfcheck.check(model, folder, batch_sizes=[1, 2]).passed, speed_up.name
    assert "batch_norm" not in str(model.module.graph)
    assert first.module.conv.weight.is_contiguous()
    assert np.array_equal(first.run(batch)[1]["logits"], before)


def test_a_model_cannot_write_to_its_callers_batch(folder):
    batch = pictures(1).numpy()
    replace(runtimes.load(folder, "cpu"), module=torch.Tensor.zero_).run(batch)
    assert batch.any()


def test_without_a_gpu_only_cpu_and_auto_load(folder, monkeypatch):
    monkeypatch.setattr(runtimes.named("torch"), "gpu_problem", lambda: "there is none")
    assert runtimes.load(folder, "auto").device == "cpu"
    for wanted in ("gpu", "tpu"):
        with pytest.raises(DeviceError, match="TORCHCRATE_DEVICE"):
            runtimes.load(folder, wanted)


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        (
            "The NVIDIA driver on your system is too old (found version 12020)",
            "driver is too old for CUDA 13.0",
        ),
        ("CUDA driver version is insufficient for CUDA runtime version", "driver is too old"),
        ("CUDA error: no kernel image is available for execution on the device", "(sm_75 sm_80)"),
        ("No CUDA GPUs are available", "no device is visible"),
        ("CUDA unknown error", "does not start"),
    ],
)
def test_a_gpu_that_does_not_start_has_its_cause_named(said, cause):
    sentence = devices.name_the_cause(said, "13.0", "sm_75 sm_80")
    assert cause in sentence
    assert said in sentence


def test_a_folder_of_format_version_1_still_loads_and_answers():
    folder = ModelFolder.open(VERSION_1)
    assert json.loads((VERSION_1 / "model.json").read_bytes())["format_version"] == 1
    verdict = verdict_of(folder)
    assert verdict.passed
    assert verdict.prediction["predictions"][0]["label"] in ("red", "green", "blue")


@pytest.mark.parametrize(
    ("change", "name"), [({"format_version": 3}, "version 3"), ({"format": "x9"}, "'x9'")]
)
def test_a_newer_format_is_refused_by_name(folder, change, name):
    info = folder.path / "model.json"
    info.write_text(json.dumps({**json.loads(info.read_bytes()), **change}))
    with pytest.raises(FolderError, match=f"{name}.*Upgrade"):
        runtimes.load(ModelFolder.open(folder.path), "cpu")
