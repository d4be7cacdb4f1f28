"""Export and the server's own start-up on a GPU. Needs no engine and no network."""

import pytest
import torch

from tests.export.making import make, started
from tests.models import tiny
from tests.support import CAT
from torchcrate.builder.export import convert
from torchcrate.builder.export.cached import export_model
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.serving import runtimes
from torchcrate.serving.checks import startup
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.runtimes.pytorch import devices

pytestmark = pytest.mark.gpu

VARIANTS = [{"method": "script"}, {"method": "trace"}, {"format": "export"}]


@pytest.fixture(autouse=True)
def gpu(tmp_path, monkeypatch):
    assert devices.gpu_problem() is None
    monkeypatch.setenv("TORCHCRATE_CACHE", str(tmp_path / "cache"))


def random_model(tmp_path, name="resnet18", **values):
    settings = ModelSettings(model=name, weights="none", batch_size=4, **values)
    report = convert.from_settings(settings, {}, name, CAT.read_bytes(), ".png", tmp_path / name)
    return ModelFolder.open(tmp_path / name), report


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_an_export_is_verified_on_the_gpu(tmp_path, variant, precision):
    folder, report = random_model(tmp_path, precision=precision, **variant)
    assert (report["device"], report["device_name"]) == ("cuda", torch.cuda.get_device_name())
    assert started(folder, "gpu").model.device == "cuda"


@pytest.mark.parametrize(
    "values",
    [
        *({"model": "resnet18", **variant} for variant in VARIANTS),
        {"model": "resnet18", "precision": "fp16"},
        {"model": "swin_t"},
        {"model": "lraspp_mobilenet_v3_large", "image_size": 128},
        {"model": "fasterrcnn_mobilenet_v3_large_320_fpn"},
    ],
    ids=str,
)
def test_a_file_exported_without_a_gpu_runs_on_one(monkeypatch, values):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for the worker; this process has its GPU already
    export = export_model(ModelSettings(weights="none", batch_size=2, **values))
    assert export.report["device"] == "cpu"
    model = started(export.folder, "gpu").model
    assert model.device == "cuda"
    for batch in torch.rand(4, 1, 3, *export.folder.info.recipe.size).numpy():
        model.run(batch)
        if export.folder.info.format == "torchscript":
            assert "TensorExpr" not in str(torch.jit.last_executed_optimized_graph())


@pytest.mark.parametrize("name", ["channels-last", "freeze", "pinned-memory", "cuda-graphs", "all"])
def test_a_speed_up_keeps_the_answers(tmp_path, name):
    folder, _ = random_model(tmp_path)
    plain = runtimes.load(folder, "gpu")
    wanted = tuple(speed_up.name for speed_up in plain.speed_ups() if name in (speed_up.name, "all"))
    proven = started(folder, "gpu", wanted)
    assert proven.speed_ups == wanted != ()
    model = proven.model
    batch = torch.randn(4, 3, 224, 224).numpy()  # a replayed graph must see new inputs
    with model.exact():
        for row, expected in zip(model.run(batch), plain.run(batch), strict=True):
            torch.testing.assert_close(row["logits"], expected["logits"], rtol=1e-3, atol=1e-3)
    assert model.healthy()


def test_changed_weights_fail_on_the_gpu(tmp_path):
    folder = make(tmp_path, tiny.classifier()).folder
    model = runtimes.load(folder, "gpu")
    model.module.conv.weight.data *= 1.05
    with pytest.raises(startup.SelfCheckError, match="relative error"):
        startup.prove(model, folder, [1])
