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

from torchcrate.preprocessing import pipeline
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.errors import ServingError
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.runtimes.base import DEVICE_NORMALISE, Model, SpeedUp
from torchcrate.serving.runtimes.pytorch import cuda, private_api
from torchcrate.serving.runtimes.pytorch.normalise import Normalise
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
    recipe: Recipe | None = None
    normalise: Normalise | None = None

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name() if self.device == "cuda" else "cpu"

    def run(self, batch: Batch) -> list[Row]:
        with torch.inference_mode():
            images = self.on_device(batch)
            output = self.module(list(images) if self.takes_list else images)
            return self.task.rows(output, len(batch), to_array)

    def on_device(self, batch: Batch) -> torch.Tensor:
        images = torch.from_numpy(np.require(batch, requirements=["C", "W"]))
        if self.pinned:
            images = images.pin_memory().to(self.device, non_blocking=True)
        if images.dtype == torch.uint8:
            assert self.normalise
            images = self.normalise(images.to(self.device))
        # Outputs may be views of the input, and a model may write to it: it gets a copy of its own.
        return images.to(self.device, self.dtype, copy=True, memory_format=self.memory_format)

    def exact(self) -> AbstractContextManager[None]:
        return without_tf32()

    def speed_ups(self) -> list[SpeedUp]:
        on_gpu = self.device == "cuda"
        # Padding with zeros is done after normalising, and differs from picture to picture.
        takes_pixels = self.recipe and self.recipe.pad_color is not None
        last = [speed_up(DEVICE_NORMALISE, _normalising, default=on_gpu)] if takes_pixels else []
        if not on_gpu:
            return [*self.offered, *last]
        # A CUDA graph cannot hold steps that depend on the data.
        graphs = [] if self.task.dynamic_shapes else [speed_up("cuda-graphs", _graphed, default=False)]
        pinned = speed_up("pinned-memory", lambda model: replace(model, pinned=True))
        return [*self.offered, pinned, *graphs, *last]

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


def _normalising(model: TorchModel) -> TorchModel:
    """The self-check sends floats, so check here that every level of every channel becomes the same input."""
    assert model.recipe
    recipe, model = model.recipe, replace(model, normalise=Normalise(model.recipe, model.device))
    pixels = (np.arange(256).reshape(8, 32, 1) + 85 * np.arange(recipe.shape[0])).astype(np.uint8)
    wanted = pipeline.normalised(pixels, recipe)
    given = to_array(replace(model, dtype=torch.float32).on_device(pixels[None])[0])
    # A GPU divides by multiplying, which can change the last bit.
    if not np.abs(given - wanted).max() <= 1e-5 * np.abs(wanted).max():
        raise ServingError(f"{model.device_name} normalises pixels to other values than the recipe does.")
    return model


def _channels_last(model: TorchModel) -> TorchModel:
    module = copy.deepcopy(model.module)
    assert isinstance(module, torch.nn.Module)
    for parameter in module.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return replace(model, module=module, memory_format=torch.channels_last)


CHANNELS_LAST = speed_up("channels-last", _channels_last)
