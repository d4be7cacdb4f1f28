"""Models that their users cannot edit: another format, a fixed batch size, and kernels for a CPU only."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import torchcrate
from torchcrate.serving import runtimes
from torchcrate.serving.checks import startup
from torchcrate.serving.folder import ModelFolder

pytestmark = pytest.mark.usefixtures("private_cache")


class Unscriptable(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.fc = nn.Conv2d(3, 4, 3), nn.Linear(4, 5)

    def scores(self, *pictures):
        return self.fc(self.conv(*pictures).mean((2, 3)))


class MakesTensors(Unscriptable):
    """As DETR does: a trace records the device of the tensor that it makes."""

    def forward(self, x):
        return self.scores(x) + torch.arange(5, device=x.device)


class CountsPictures(Unscriptable):
    """As RT-DETR does."""

    def forward(self, x):
        return self.scores(x).reshape(len(x), 5)


class Branches(Unscriptable):
    def forward(self, x):
        return self.scores(x) if x.mean() > 0 else -self.scores(x)


def export(module, tmp_path, **settings):
    return torchcrate.export(module, image_size=16, out_dir=tmp_path / "out", **settings)


@pytest.mark.slow
def test_without_a_format_one_that_verifies_is_taken(tmp_path):
    exported = export(MakesTensors(), tmp_path)
    assert exported.info.format == "export" and exported.artifact.name == "makestensors_gpu_16_1.pt2"
    assert any("Used FORMAT=export" in note and "CPU is baked" in note for note in exported.report["notes"])
    assert not list(exported.artifact.parent.glob("*.pt"))


@pytest.mark.slow
def test_a_format_that_was_asked_for_is_kept_and_a_working_one_advised(tmp_path):
    with pytest.raises(torchcrate.StepError, match="Use FORMAT=export, which verifies"):
        export(MakesTensors(), tmp_path, format="torchscript")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["torchscript", "export"])
def test_no_format_is_advised_where_none_works(tmp_path, format):
    with pytest.raises(torchcrate.TorchcrateError) as refusal:
        export(Branches(), tmp_path, format=format)
    assert "FORMAT" not in refusal.value.remedy


@pytest.mark.slow
@pytest.mark.parametrize("format", ["torchscript", "export", "onnx"])
def test_a_model_that_fixes_its_batch_size_answers_for_any_number_of_pictures(tmp_path, format):
    module = CountsPictures()
    exported = export(module, tmp_path, format=format, device="cpu", batch_size=3)
    assert exported.info.fixed_batch and exported.info.format == format
    assert any("batches of exactly 3" in note for note in exported.report["notes"])
    folder = ModelFolder.open(exported.artifact)
    proven = startup.prove(runtimes.load(folder, "cpu"), folder, [1, 2, 3])
    assert bool(proven.speed_ups) == (format != "onnx")
    for count in (1, 2, 3, 7):
        batch = torch.randn(count, 3, 16, 16)
        rows = [row["logits"] for row in proven.model.run(batch.numpy())]
        np.testing.assert_allclose(rows, module(batch).detach(), atol=1e-5)


def quantised():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 5, 16), quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig("qnnpack")
    model = quantization.prepare(model)
    model(3 * torch.randn(8, 3, 16, 16))
    return torch.jit.script(quantization.convert(model))


@pytest.mark.slow
def test_kernels_for_a_cpu_only_are_refused_for_a_gpu(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        quantised().save(tmp_path / "int8.pt")
    with pytest.raises(torchcrate.InputError, match=r"(?s)quantized::conv2d.*only on a CPU.*DEVICE=cpu"):
        export(tmp_path / "int8.pt", tmp_path)
    assert export(tmp_path / "int8.pt", tmp_path, device="cpu").info.device == "cpu"
