"""PyTorch, for TorchScript files and torch.export archives."""

import importlib

from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.runtimes.base import Model, Runtime
from torchcrate.serving.runtimes.pytorch.devices import gpu_problem

_LOADERS = {"torchscript": "torchscript", "export": "exported_program"}


class Torch(Runtime):
    title = "torch"
    formats = {"torchscript": "pytorch_torchscript", "export": "pytorch_export"}
    packages = large_packages = ("torch",)
    base_memory = 640 << 20
    devices = ("gpu", "cpu")
    precisions = ("fp32", "fp16", "bf16")
    has_speed_ups = True

    def gpu_problem(self) -> str | None:
        return gpu_problem()

    def load(self, folder: ModelFolder, device: str, threads: int | None) -> Model:
        loader = importlib.import_module(f"{__name__}.{_LOADERS[folder.info.format]}")
        model: Model = loader.load(folder, device, threads)
        return model
