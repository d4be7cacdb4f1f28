"""The model's speed-ups on a GPU, and how it notices that the GPU is lost."""

import subprocess
import sys

import numpy as np
import pytest

from tests.export.making import started
from tests.gpu.support import SIDE, WANTED, device_name, exported, no_rehearsal
from torchcrate.serving import runtimes
from torchcrate.serving.runtimes import nvidia_driver

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("resnet18"))[0]


def assert_same_answers(proven, plain, tolerance):
    """With new inputs at each size, which a replayed graph must see."""
    recipe, random = plain.recipe, np.random.default_rng(0)
    for size in (4, 1, 2, 4):
        pixels = random.integers(0, 256, (size, SIDE, SIDE, 3), np.uint8)
        floats = ((pixels / 255 - recipe.mean) / recipe.std).transpose(0, 3, 1, 2).astype(np.float32)
        with proven.model.exact():
            rows = proven.model.run(pixels if "device-normalise" in proven.speed_ups else floats)
            for row, expected in zip(rows, plain.run(floats), strict=True):
                gap = np.linalg.norm(row["logits"] - expected["logits"]) / np.linalg.norm(expected["logits"])
                assert gap < tolerance
    assert proven.model.healthy()


@pytest.mark.parametrize(
    "name",
    [
        *("channels-last", "freeze", "device-normalise"),
        *(pytest.param(name, marks=no_rehearsal) for name in ("pinned-memory", "cuda-graphs")),
    ],
)
def test_a_speed_up_keeps_the_answers(folder, name):
    proven = started(folder, WANTED, (name,))
    assert proven.speed_ups == (name,)
    assert_same_answers(proven, runtimes.load(folder, WANTED), 5e-4)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 5e-4), ("fp16", 1e-2)])
@pytest.mark.parametrize("format", ["torchscript", "export"])
def test_all_speed_ups_work_together(tmp_path, format, precision, tolerance):
    folder, _ = exported(tmp_path, format=format, precision=precision)
    plain = runtimes.load(folder, WANTED)
    offered = [speed_up.name for speed_up in plain.speed_ups()]
    proven = started(folder, WANTED, offered)
    assert list(proven.speed_ups) == offered
    assert_same_answers(proven, plain, tolerance)


@no_rehearsal
def test_the_driver_and_torch_name_the_same_gpu():
    assert device_name() == nvidia_driver.gpu_name()


# An index out of range ends CUDA for the one process that makes it.
BAD_INDEX = """
import contextlib, torch
from torchcrate.serving.runtimes.pytorch import cuda

print(cuda.responds())
with contextlib.suppress(RuntimeError):
    torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")].item()
print(cuda.responds())
"""


@no_rehearsal
def test_a_lost_gpu_is_noticed():
    done = subprocess.run([sys.executable, "-c", BAD_INDEX], capture_output=True, text=True)
    assert [word for word in done.stdout.split() if word in ("True", "False")] == ["True", "False"], (
        done.stderr
    )
