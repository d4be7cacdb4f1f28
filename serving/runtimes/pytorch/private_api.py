"""Every private name of torch and torchvision that an image uses, with the reason. Each has a test."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


def allow_fusers(on_cpu: bool, on_gpu: bool) -> None:
    """For the whole process. The public `torch.jit.fuser` holds only inside a `with` block."""
    torch._C._jit_override_can_fuse_on_cpu(on_cpu)
    torch._C._jit_override_can_fuse_on_gpu(on_gpu)


@contextmanager
def fusers_restored() -> Iterator[None]:
    """For loading a model in a process that is the user's own."""
    before = torch._C._jit_can_fuse_on_cpu(), torch._C._jit_can_fuse_on_gpu()
    try:
        yield
    finally:
        allow_fusers(*before)


def load_torchvision_operators() -> None:
    """Its library alone: the Python package doubles the start-up time and needs sympy and a writable /tmp."""
    spec = importlib.util.find_spec("torchvision")
    libraries = sorted(Path(spec.origin).parent.glob("_C*.so")) if spec and spec.origin else []
    for library in libraries:
        torch.ops.load_library(str(library))
    if not libraries:
        importlib.import_module("torchvision")
