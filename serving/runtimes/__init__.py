"""The registry of runtimes. A runtime loads a model file and runs it."""

import pkgutil
from functools import cache

from torchcrate.serving.errors import DeviceError, FolderError, ServingError, last_line
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.runtimes.base import Model, Runtime

# A format's usual runtime is the first one that runs it.
RUNTIMES = {
    "torch": "torchcrate.serving.runtimes.pytorch:Torch",
    "onnxruntime": "torchcrate.serving.runtimes.onnx_runtime:OnnxRuntime",
    "openvino": "torchcrate.serving.runtimes.open_vino:OpenVino",
}
_DEVICE_CHOICES = ("gpu", "cpu", "auto")


@cache
def named(name: str) -> Runtime:
    runtime: Runtime = pkgutil.resolve_name(RUNTIMES[name])()
    return runtime


def formats() -> tuple[str, ...]:
    """Every format that some runtime runs. The first is the default."""
    return tuple(dict.fromkeys(format for name in RUNTIMES for format in named(name).formats))


def names_for(format: str) -> list[str]:
    return [name for name in RUNTIMES if format in named(name).formats]


def for_format(format: str, name: str | None = None) -> Runtime:
    """The runtime `name`, or else the format's usual one."""
    if not (names := names_for(format)):
        raise FolderError(
            f"The model is in the format {format!r}, and this torchcrate reads {', '.join(formats())}. "
            "Upgrade torchcrate."
        )
    if name not in (None, *names):
        raise FolderError(f"This torchcrate has no runtime {name!r} for {format} files. Upgrade torchcrate.")
    return named(name or names[0])


def choose_device(runtime: Runtime, wanted: str, target: str) -> str:
    """Either "cpu" or "cuda", for a model built for `target`. `auto` keeps a cpu model on the CPU."""
    if wanted not in _DEVICE_CHOICES:
        raise DeviceError(f"TORCHCRATE_DEVICE is {wanted!r}. Choose one of {', '.join(_DEVICE_CHOICES)}.")
    if wanted == "cpu" or (wanted == "auto" and target == "cpu"):
        return "cpu"
    problem = runtime.gpu_problem()
    if problem and wanted == "gpu":
        raise DeviceError(
            f"No GPU can be used: {problem}. To run on the CPU instead, set TORCHCRATE_DEVICE=cpu or auto."
        )
    return "cpu" if problem else "cuda"


def load(folder: ModelFolder, device: str, threads: int | None = None) -> Model:
    """`device` is gpu, cpu or auto."""
    from torchcrate.serving.runtimes.fixed_batch import FixedBatch  # it imports NumPy

    info = folder.info
    runtime = for_format(info.format, info.runtime)
    if not folder.model_file.is_file():
        raise FolderError(f"The model file {folder.model_file} is missing. Export the model again.")
    try:
        model = runtime.load(folder, choose_device(runtime, device, info.device), threads)
        return FixedBatch(model, info.batch_size) if info.fixed_batch else model
    except ServingError:
        raise
    except Exception as error:
        raise _load_error(folder, error) from error


def _load_error(folder: ModelFolder, error: Exception) -> ServingError:
    # A shared library that does not load raises an OSError with no errno.
    if isinstance(error, ImportError) or (isinstance(error, OSError) and error.errno is None):
        return ServingError(
            f"The runtime for {folder.info.file} cannot be loaded: {last_line(error)}. "
            f"It needs {', '.join(folder.info.requires)}, with all their libraries."
        )
    if isinstance(error, MemoryError) or "out of memory" in str(error):
        return ServingError(f"There is not enough memory to load {folder.info.file}: {last_line(error)}.")
    versions = ", ".join(f"{name} {version}" for name, version in folder.info.versions.items())
    return FolderError(
        f"Cannot load {folder.model_file}: {last_line(error)}. The file is damaged, or needs the versions "
        f"that wrote it ({versions}). Export the model again."
    )
