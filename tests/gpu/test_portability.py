"""The usual case: a file is exported where there is no GPU, and then runs on one."""

import pytest
import torch

from tests.export.making import started
from tests.gpu.support import DEVICE, SIDE, VARIANTS, WANTED, device_name
from torchcrate.builder.export.cached import export_model
from torchcrate.builder.settings.model import ModelSettings

pytestmark = pytest.mark.gpu

RESNET = {"model": "resnet18", "image_size": SIDE}


@pytest.mark.parametrize(
    "values",
    [
        *({**RESNET, **variant} for variant in VARIANTS),
        {**RESNET, "precision": "fp16"},
        {"model": "swin_t", "image_size": SIDE},
        {"model": "lraspp_mobilenet_v3_large", "image_size": 128},
        {"model": "fasterrcnn_mobilenet_v3_large_320_fpn"},
    ],
    ids=lambda values: "-".join(map(str, values.values())),
)
def test_a_file_exported_without_a_gpu_runs_on_one(tmp_path, monkeypatch, values):
    name = device_name()  # CUDA reads the variable below only once, so this process starts it first
    with monkeypatch.context() as worker:
        worker.setenv("TORCHCRATE_CACHE", str(tmp_path))
        worker.setenv("CUDA_VISIBLE_DEVICES", "")
        export = export_model(ModelSettings(weights="none", batch_size=2, **values))
    assert export.report["device"] == "cpu"
    model = started(export.folder, WANTED).model
    assert (model.device, model.device_name) == (DEVICE, name)
    for batch in torch.rand(4, 1, 3, *export.folder.info.recipe.size).numpy():
        model.run(batch)
        if export.folder.info.format == "torchscript":
            graph = str(torch.jit.last_executed_optimized_graph())
            assert graph.startswith("graph(") and "TensorExpr" not in graph
