"""Loads a model file. A format is the module of its name here, with `load(folder, device, threads)`."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from torchcrate.serving import devices
from torchcrate.serving.errors import FolderError, ServingError, last_line
from torchcrate.serving.folder import ModelFolder

if TYPE_CHECKING:  # the builder reads FORMATS without NumPy
    from torchcrate.serving.backends.base import Model

FORMATS = tuple(
    module.name
    for module in pkgutil.iter_modules(__path__)
    if module.name != "base" and module.name[0] != "_"
)


def load(folder: ModelFolder, device: str, threads: int | None = None) -> "Model":
    """`device` is gpu, cpu or auto."""
    info = folder.info
    if info.format not in FORMATS:
        raise FolderError(
            f"{folder.path} holds a model in the format {info.format!r}, and this torchcrate reads "
            f"{', '.join(FORMATS)}. Upgrade torchcrate."
        )
    if not folder.model_file.is_file():
        raise FolderError(f"The model file {folder.model_file} is missing. Export the model again.")
    try:
        backend = importlib.import_module(f"{__name__}.{info.format}")
        model: Model = backend.load(folder, devices.choose(device, info.device), threads)
    except ServingError:
        raise
    except (ImportError, OSError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise _unreadable(folder, error) from error
        raise ServingError(
            f"The runtime for {info.file} cannot be loaded: {last_line(error)}. "
            f"It needs {', '.join(info.requires)}, with all their libraries."
        ) from error
    except Exception as error:
        raise _unreadable(folder, error) from error
    return model


def _unreadable(folder: ModelFolder, error: Exception) -> ServingError:
    if isinstance(error, MemoryError) or "out of memory" in str(error):
        return ServingError(f"There is not enough memory to load {folder.info.file}: {last_line(error)}.")
    versions = ", ".join(f"{name} {version}" for name, version in folder.info.versions.items())
    return FolderError(
        f"Cannot load {folder.model_file}: {last_line(error)}. The file is damaged, or needs the versions "
        f"that wrote it ({versions}). Export the model again."
    )
