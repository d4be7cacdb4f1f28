"""TorchScript files (.pt)."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from torchcrate.serving import tasks
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.runtimes.pytorch import private_api
from torchcrate.serving.runtimes.pytorch.model import CHANNELS_LAST, DTYPES, TorchModel, set_up, speed_up


@contextmanager
def quietly() -> Iterator[None]:
    """Hide torch's notice that TorchScript is deprecated."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


def takes_list(module: Any) -> bool:
    """True for torchvision's detectors as `torch.jit.script` alone leaves them."""
    return isinstance(module.forward.schema.arguments[1].type, torch.ListType)


def _frozen(model: TorchModel) -> TorchModel:
    """Turn weights into constants, and fold each batch norm into its convolution."""
    with quietly():
        return replace(model, module=torch.jit.freeze(model.module))


def load(folder: ModelFolder, device: str, threads: int | None) -> TorchModel:
    info = folder.info
    set_up(info, threads)
    # A fuser compiles new kernels whenever a shape inside the model changes, as the number of detections
    # does. No warm-up covers that, so requests would wait for kernels that no check has seen.
    private_api.allow_fusers(on_cpu=False, on_gpu=False)
    with quietly():
        module = torch.jit.load(folder.model_file, map_location=device).eval()
    offered = (CHANNELS_LAST, speed_up("freeze", _frozen))
    task, dtype = tasks.named(info.task), DTYPES[info.precision]
    return TorchModel(module, device, task, dtype, takes_list(module), offered, recipe=info.recipe)
