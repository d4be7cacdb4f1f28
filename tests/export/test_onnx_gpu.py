"""FORMAT=onnx DEVICE=gpu, as far as it goes with no GPU and no engine."""

import json
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from tests.export.making import make, pictures
from tests.models import tiny
from tests.support import free_port
from torchcrate.builder.cli import doctor
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.export import formats
from torchcrate.builder.export.formats.onnx import Onnx
from torchcrate.builder.kubernetes import diagnosis
from torchcrate.builder.settings.image import ImageSettings
from torchcrate.builder.settings.resolve import from_keywords
from torchcrate.builder.workflows.image import check_image_settings
from torchcrate.serving import runtimes
from torchcrate.serving.errors import DeviceError
from torchcrate.serving.runtimes import onnx_cuda
from torchcrate.serving.runtimes.onnx_runtime import CudaModel, OnnxModel


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_the_builder_verifies_on_its_cpu_and_says_so_and_never_passes_that_off_as_a_gpu(tmp_path):
    made = make(tmp_path, tiny.classifier(), format="onnx")
    assert made.report["device"] == "cpu" and "verified on the CPU" in " ".join(made.report["notes"])
    assert "onnxruntime-gpu" in made.folder.info.requires and "onnxruntime" not in made.folder.info.requires
    [row] = runtimes.load(made.folder, "auto").run(pictures(1).numpy())
    torch.testing.assert_close(torch.from_numpy(row["logits"]), tiny.classifier()(pictures(1))[0])
    with pytest.raises(DeviceError, match="No GPU can be used"):
        runtimes.load(made.folder, "gpu")
    with pytest.raises(DeviceError, match="fell back to the CPU"):
        runtimes.named("onnxruntime").load(made.folder, "cuda", 1)


@pytest.mark.parametrize(("device", "tried"), [("cpu", True), ("gpu", False)])
def test_an_export_that_leaves_the_default_format_takes_onnx_for_a_cpu_only(
    tmp_path, monkeypatch, device, tried
):
    asked = []

    def refuse(self, job, method, path):
        asked.append(type(self))
        raise StepError("It cannot be written.")

    for name in formats.FORMATS:
        monkeypatch.setattr(type(formats.named(name)), "write", refuse)
    with pytest.raises(StepError):
        make(tmp_path, tiny.classifier(), device=device)
    assert (Onnx in asked) == tried


def test_a_check_has_its_own_session_and_gives_it_back_after_a_failure():
    model = CudaModel(OnnxModel("with TF32", None), lambda: "without")
    with pytest.raises(KeyError, match="without"), model.exact():
        raise KeyError(model.model.session)
    assert model.model.session == "with TF32"


@pytest.mark.parametrize(
    ("values", "words"), [({"cuda": "12.6"}, "CUDA 13.0 only"), ({"platform": "arm64"}, "linux/amd64 only")]
)
def test_a_build_that_does_not_exist_is_refused(values, words):
    check_image_settings(from_keywords({"format": "onnx", "cuda": "13.0"}))
    with pytest.raises(InputError, match=words):
        check_image_settings(from_keywords({"format": "onnx", **values}))


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("CUDA failure 35: CUDA driver version is insufficient for CUDA runtime version", "too old"),
        ("cudaErrorNoKernelImageForDevice:no kernel image is available for execution", "architecture"),
    ],
)
def test_a_pods_diagnosis_names_the_format_that_would_run(said, cause):
    ended = {"terminated": {"exitCode": 1, "reason": "Error", "message": onnx_cuda.name_the_cause(said)}}
    status = {"containerStatuses": [{"name": "model", "state": {}, "lastState": ended, "restartCount": 1}]}
    found = diagnosis.of_pod({"metadata": {"name": "pod"}, "status": status})
    assert cause in found.cause and "FORMAT=torchscript" in found.remedy


@pytest.mark.parametrize(
    ("driver", "capability", "runs"),
    [(580, "7.5", True), (580, "8.7", True), (580, "12.0", True), (580, "10.0", False), (535, "9.0", False)],
)
def test_doctor_knows_which_gpus_it_runs_on(monkeypatch, driver, capability, runs):
    def nvidia_smi(command, **_):
        text = capability if "compute_cap" in command[1] else f"{driver}.1, Some GPU"
        return SimpleNamespace(stdout=f"{text}\n", returncode=0)

    monkeypatch.setattr(doctor.shutil, "which", lambda name: name)
    monkeypatch.setattr(doctor.process, "run", nvidia_smi)
    first, *others = doctor._gpu(None, ImageSettings(cuda="12.6"), runtimes.named("torch"))
    assert first.status == "ok"
    assert [("FORMAT=onnx" in each.detail, each.status) for each in others] == [(True, "warning")] * (
        not runs
    )


@pytest.mark.parametrize(
    ("formats", "status", "needs"), [("onnx", "ok", "4.50 GB"), ("onnx,export", "warning", "9.00 GB")]
)
def test_doctor_asks_for_the_disk_of_the_largest_image(monkeypatch, tmp_path, formats, status, needs):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "torchcrate.yaml").write_text(f"format: [{formats}]\ncheckpoint: not-trained-yet.pt")
    monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{free_port()}")
    monkeypatch.setattr(doctor.shutil, "disk_usage", lambda _: SimpleNamespace(free=6e9))
    disk = json.loads(CliRunner().invoke(doctor.doctor_command, ["--json"]).stdout)["checks"][-1]
    assert disk["status"] == status and disk["detail"].endswith(needs)
