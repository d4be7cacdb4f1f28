"""What TorchScript does on a GPU, as far as a CPU can show it."""

import json

import pytest
import torch

from tests.export.making import make, pictures
from tests.models import tiny
from tests.support import CAT
from torchcrate.builder.export import convert
from torchcrate.builder.export.types import Sample
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.serving import runtimes, smoke
from torchcrate.serving.checks import startup
from torchcrate.serving.errors import last_line
from torchcrate.serving.runtimes.pytorch.model import TorchModel

# As c10/cuda/CUDAException.cpp words it.
CUDA_HINTS = """
Search for `cudaErrorMemoryAllocation' in the documentation for more information.
CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be incorrect.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
"""  # noqa: E501


class Varying(tiny.Classifier):
    """As in a detector, the length of a tensor depends on the picture."""

    def forward(self, x):
        bright = x[x > 0.5]
        return self.fc(self.features(x)) + ((bright * 2 + 1).sigmoid() * bright).mean()


@pytest.fixture
def fuser_on():
    """As it is for a GPU. This build has no compiler for the CPU, so the fuser interprets its kernels."""
    jit = torch._C
    before = jit._jit_can_fuse_on_cpu(), jit._jit_can_fuse_on_gpu(), jit._jit_get_te_must_use_llvm_cpu()

    def switch(cpu=True, gpu=True, llvm=False):
        jit._jit_override_can_fuse_on_cpu(cpu)
        jit._jit_override_can_fuse_on_gpu(gpu)
        jit._jit_set_te_must_use_llvm_cpu(llvm)

    yield switch
    switch(*before)


def fuses(run):
    """On pictures other than the sample."""
    graphs = []
    for picture in pictures(3):
        for _ in range(3):
            run(picture[None])
            graphs.append(str(torch.jit.last_executed_optimized_graph()))
    return any(group in graph for graph in graphs for group in ("TensorExpr", "FusionGroup"))


@pytest.mark.parametrize("speed_ups", ["default", "none"])
def test_no_kernel_is_compiled_for_a_model_that_serves(tmp_path, fuser_on, speed_ups):
    folder = make(tmp_path, Varying()).folder
    fuser_on()
    with torch.inference_mode():
        assert fuses(torch.jit.load(folder.model_file))
    model = startup.prove(runtimes.load(folder, "cpu"), folder, [1], [speed_ups]).model
    assert not fuses(lambda batch: model.run(batch.numpy()))
    assert not torch._C._jit_can_fuse_on_gpu()


def test_an_export_leaves_the_fuser_of_its_callers_process_on(tmp_path, fuser_on):
    fuser_on(cpu=False)
    convert.from_module(
        tiny.classifier(), ModelSettings(image_size=32), Sample(CAT.read_bytes(), ".png"), tmp_path / "m"
    )
    assert torch._C._jit_can_fuse_on_gpu()


class Failing(torch.nn.Module):
    def forward(self, said: str):
        if said:
            raise RuntimeError(said)
        count: int = len(said)
        return count


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize("hints", ["", CUDA_HINTS])
def test_a_cuda_error_is_told_by_its_cause(tmp_path, scripted, hints):
    module = Failing()
    if scripted:
        torch.jit.script(module).save(tmp_path / "failing.pt")
        module = torch.jit.load(tmp_path / "failing.pt")
    with pytest.raises((RuntimeError, torch.jit.Error)) as raised:
        module(f"CUDA error: out of memory{hints}")
    assert last_line(raised.value).endswith("CUDA error: out of memory")


def test_an_operators_error_in_torchscript_is_told_by_its_cause():
    with pytest.raises(RuntimeError) as raised:
        torch.jit.script(tiny.classifier())(torch.zeros(1, 5, 8, 8))
    assert last_line(raised.value).startswith("RuntimeError: Given groups=1")


@pytest.fixture(scope="module")
def batched(tmp_path_factory):
    return make(tmp_path_factory.mktemp("batched"), tiny.classifier(), batch_size=4, device="cpu").folder.path


def test_the_smoke_test_runs_the_model_that_would_serve(batched, monkeypatch):
    runs, run = [], TorchModel.run

    def watched(model, batch):
        runs.append((len(batch), model.memory_format, "batch_norm" in str(model.module.inlined_graph)))
        return run(model, batch)

    monkeypatch.setattr(TorchModel, "run", watched)
    told = smoke.smoke_test(batched)
    assert runs == [(size, torch.channels_last, False) for size in (1, 2, 4) for _ in range(3)]
    assert (told["passed"], told["runs"], told["reason"]) == (True, 9, "")


def test_the_smoke_test_fails_at_any_batch_size_that_the_server_runs(batched, monkeypatch):
    keys, run = smoke.smoke_test(batched).keys(), TorchModel.run
    monkeypatch.setattr(TorchModel, "run", lambda model, batch: run(model, batch * (1 + (len(batch) == 2))))
    told = json.loads(json.dumps(smoke.smoke_test(batched)))
    assert not told["passed"]
    assert "at a batch of 2" in told["reason"]
    assert told["error"] > told["tolerance"]
    assert told.keys() == keys
