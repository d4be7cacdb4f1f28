"""Checks the CUDA libraries without a GPU: a runtime opens many only when a GPU first needs them."""

import csv
import ctypes
import re
from importlib import metadata
from pathlib import Path

from torchcrate.serving.errors import ServingError
from torchcrate.serving.runtimes import nvidia_driver
from torchcrate.serving.runtimes.base import Runtime

_SHARED = re.compile(r"\.so(\.[0-9.]+)?$")
# What torch and cuDNN open late. The others are linked by the runtime, or are plug-ins for other hardware.
_OPENED_LATE = re.compile(r"libcudnn_|libnvrtc-builtins\.so|libcusolver\.so|libtorch_cuda_linalg")


def check_cuda_libraries(runtime: Runtime) -> int:
    """Call after the model is loaded. Gives the number of libraries, or raises ServingError."""
    libraries = _recorded({*runtime.packages, *(runtime.gpu_build.packages if runtime.gpu_build else ())})
    if not any("nvidia" in path.parts for path in libraries):
        raise ServingError("This is a gpu image, and it holds no CUDA libraries.")
    for path, size in libraries.items():
        if not path.is_file() or path.stat().st_size != size:
            raise ServingError(f"The library {path} is {'damaged' if path.exists() else 'missing'}.")
    runtime.link_cuda()
    for path in libraries:
        if _OPENED_LATE.match(path.name):
            try:
                ctypes.CDLL(str(path))
            except OSError as error:
                if nvidia_driver.LIBRARY not in str(error):
                    raise ServingError(f"The library {path} does not resolve: {error}.") from error
    return len(libraries)


def _recorded(packages: set[str]) -> dict[Path, int]:
    """The shared libraries that these wheels and NVIDIA's list. `files` would hide the missing ones."""
    return {
        Path(str(package.locate_file(name))): int(size)
        for package in metadata.distributions()
        if (wheel := package.name.replace("_", "-")) in packages or wheel.startswith("nvidia-")
        for name, _, size in filter(None, csv.reader((package.read_text("RECORD") or "").splitlines()))
        if _SHARED.search(name)
    }
