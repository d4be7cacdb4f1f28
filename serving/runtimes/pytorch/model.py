"""What the formats that run on torch share."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.runtimes.base import Model, SpeedUp
from torchcrate.serving.runtimes.pytorch import cuda, private_api
from torchcrate.serving.tasks.base import Task

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def set_up(info: ModelInfo, threads: int | None) -> None:
    if threads:
        torch.set_num_threads(threads)
    if "torchvision" in info.requires and "torchvision" not in sys.modules:
        private_api.load_torchvision_operators()


@contextmanager
def without_tf32() -> Iterator[None]:
    backends: Any = torch.backends
    kernels = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)
    before = [kernel.fp32_precision for kernel in kernels]
    try:
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        yield
    finally:
        for kernel, precision in zip(kernels, before, strict=True):
            kernel.fp32_precision = precision


def to_array(leaf: Any) -> NDArray[Any]:
    if not isinstance(leaf, torch.Tensor):
        return np.asarray(leaf)
    return (leaf.float() if leaf.is_floating_point() else leaf).contiguous().numpy(force=True)


@dataclass(frozen=True)
class TorchModel:
    """`offered` are the format's own speed-ups."""

    module: Callable[[Any], Any]
    device: str
    task: Task
    dtype: torch.dtype = torch.float32
    takes_list: bool = False
    offered: tuple[SpeedUp, ...] = ()
    memory_format: torch.memory_format = torch.contiguous_format
    pinned: bool = False

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name() if self.device == "cuda" else "cpu"

    def run(self, batch: Batch) -> list[Row]:
        # Outputs may be views of the input, and a model may write to it: it gets a copy of its own.
        images = torch.from_numpy(np.require(batch, requirements=["C", "W"]))
        with torch.inference_mode():
            if self.pinned:
                images = images.pin_memory().to(self.device, non_blocking=True)
            images = images.to(self.device, self.dtype, copy=True, memory_format=self.memory_format)
            output = self.module(list(images) if self.takes_list else images)
            return self.task.rows(output, len(batch), to_array)

    def exact(self) -> AbstractContextManager[None]:
        return without_tf32()

    def speed_ups(self) -> list[SpeedUp]:
        if self.device == "cpu":
            return list(self.offered)
        # A CUDA graph cannot hold steps that depend on the data.
        graphs = [] if self.task.dynamic_shapes else [speed_up("cuda-graphs", _graphed, default=False)]
        return [*self.offered, speed_up("pinned-memory", lambda model: replace(model, pinned=True)), *graphs]

    def healthy(self) -> bool:
        return self.device == "cpu" or cuda.responds()


def speed_up(name: str, change: Callable[[TorchModel], TorchModel], *, default: bool = True) -> SpeedUp:
    def apply(model: Model) -> Model:
        assert isinstance(model, TorchModel)
        with torch.no_grad():
            return change(model)

    return SpeedUp(name, apply, default)


def _graphed(model: TorchModel) -> TorchModel:
    return replace(model, module=cuda.Graphed(model.module))


def _channels_last(model: TorchModel) -> TorchModel:
    module = copy.deepcopy(model.module)
    assert isinstance(module, torch.nn.Module)
    for parameter in module.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return replace(model, module=module, memory_format=torch.channels_last)


CHANNELS_LAST = speed_up("channels-last", _channels_last)
