"""RUNTIME=openvino, in this process."""

import importlib.util

import pytest
import torch

from tests.export.making import make, pictures, started
from tests.models import tiny
from torchcrate.builder.errors import InputError
from torchcrate.builder.export import formats
from torchcrate.builder.export.types import default_tag
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.serving import runtimes
from torchcrate.serving.errors import FolderError

OPENVINO = {"format": "onnx", "device": "cpu", "runtime": "openvino"}


class Twice(tiny.Classifier):
    def forward(self, x):
        features = self.features(x)
        return {"z": features, "head": self.fc(features), "again": features}


@pytest.mark.slow
def test_it_gives_torchs_outputs_in_fp32_and_refuses_a_damaged_file(tmp_path):
    module = Twice()
    folder = make(tmp_path, module, "raw", batch_size=4, **OPENVINO).folder
    assert (default_tag(folder.info), folder.info.requires) == ("cpu-32x48-4-onnx-openvino", ("openvino",))
    model, batch = started(folder).model, pictures(3)
    assert model.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() == "f32"
    rows = model.run(batch.numpy())
    model.run(-batch.numpy())  # must not write over the rows before it
    for name, expected in module(batch).items():
        found = torch.stack([torch.from_numpy(row[name]) for row in rows])
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)

    folder.model_file.write_bytes(folder.model_file.read_bytes()[:500])
    with pytest.raises(FolderError, match="damaged"):
        runtimes.load(folder, "cpu")


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"format": "torchscript"}, "or use FORMAT=onnx"),
        ({"device": "gpu"}, "Use FORMAT=onnx RUNTIME=openvino DEVICE=cpu"),
        ({"precision": "bf16"}, "Use PRECISION=fp32"),
    ],
)
def test_what_it_cannot_run_is_refused(values, words):
    with pytest.raises(InputError, match=words):
        formats.check(ModelSettings(**OPENVINO | values))


def test_without_the_package_the_extra_is_named(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "openvino" else find(name))
    formats.check(ModelSettings(format="onnx", device="cpu"))
    with pytest.raises(InputError, match=r"torchcrate\[openvino\]"):
        formats.check(ModelSettings(**OPENVINO))
