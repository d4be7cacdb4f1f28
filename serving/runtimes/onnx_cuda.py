"""ONNX Runtime's CUDA provider. Where that does not start, ONNX Runtime takes the CPU and raises nothing."""

import ctypes
import re
from pathlib import Path
from typing import Any

from torchcrate.serving.errors import DeviceError, ServingError
from torchcrate.serving.runtimes import nvidia_driver
from torchcrate.serving.runtimes.base import GpuBuild

BUILD = GpuBuild(
    # No cuFFT: only ONNX Runtime's own FFT operators use it, and no export holds them.
    packages={
        "onnxruntime-gpu": "==1.32.*",
        "nvidia-cublas": "==13.*",
        "nvidia-cuda-nvrtc": "==13.*",
        "nvidia-cuda-runtime": "==13.*",
        "nvidia-cudnn-cu13": "==9.*",
        "nvidia-curand": "==10.*",
    },
    cuda="13.0",
    architectures=(75, 80, 86, 89, 90, 120),
    gpus="Turing to Hopper, and RTX Blackwell (sm 75-90, 120); no B200 or B300",
    base_memory=448 << 20,
)
_PROVIDER = "CUDAExecutionProvider"
_LIBRARIES = (
    *("libcudart.so.13", "libcublasLt.so.13", "libcublas.so.13"),
    *("libcurand.so.10", "libcudnn.so.9", "libnvrtc.so.13"),
)
# An ONNX file for y = Relu(x), on one float.
_PROBE = bytes.fromhex(
    "08083a330a0c0a0178120179220452656c751201675a0f0a0178120a0a08080112040a020801"
    "620f0a0179120a0a08080112040a02080142040a001011"
)


def link() -> None:
    """Open the wheels' libraries, which are on no search path, and then the provider itself."""
    import onnxruntime

    if _PROVIDER not in onnxruntime.get_available_providers():
        raise ServingError("the onnxruntime package is installed, which has no CUDA; onnxruntime-gpu has it")
    package = Path(onnxruntime.__file__).parent
    in_wheels = {path.name: path for path in package.parent.glob("nvidia/*/lib/*.so*")}
    builtins = [name for name in in_wheels if name.startswith("libnvrtc-builtins.so")]  # NVRTC asks by name
    try:
        for name in (*_LIBRARIES, *builtins):
            ctypes.CDLL(str(in_wheels.get(name, name)))
        if nvidia_driver.absence():  # with a driver, a session opens it
            ctypes.CDLL(str(package / "capi" / "libonnxruntime_providers_cuda.so"))
    except OSError as error:
        if not str(error).startswith(nvidia_driver.LIBRARY):
            raise ServingError(
                f"a library of ONNX Runtime's CUDA provider does not open ({error})"
            ) from error


def session(model: Path | bytes, options: Any = None, *, tf32: bool = True) -> Any:
    """One that runs on the GPU, and fails rather than leave it."""
    import onnxruntime

    # The default search would time every convolution again whenever the batch size changes.
    provider = (_PROVIDER, {"use_tf32": int(tf32), "cudnn_conv_algo_search": "HEURISTIC"})
    made = onnxruntime.InferenceSession(model, options, providers=[provider], enable_fallback=False)
    if _PROVIDER not in made.get_providers():
        raise DeviceError("ONNX Runtime fell back to the CPU, and has logged why")
    return made


def probe() -> None:
    """Unlike a session alone, a kernel also finds a GPU that this build has no code for."""
    import numpy as np

    session(_PROBE).run(None, {"x": np.ones(1, np.float32)})


def responds() -> bool:
    try:
        probe()
    except Exception as error:
        return "out of memory" in str(error) or "Failed to allocate" in str(error)
    return True


def gpu_problem() -> str | None:
    if absence := nvidia_driver.absence():
        return absence
    try:
        link()
        probe()
    except ServingError as error:
        return str(error)
    except Exception as error:  # ONNX Runtime's kinds share no base
        return name_the_cause(" ".join(str(error).split()))
    return None


def name_the_cause(said: str) -> str:
    if core := re.search(r"CUDA (failure|error) [^;]*[^; ]", said):  # it lies amid C++ signatures
        said = core[0]
    if nvidia_driver.is_too_old(said):
        cause = f"the NVIDIA driver is too old for CUDA {BUILD.cuda}, the only one that ONNX Runtime has"
    elif "no kernel image" in said:
        cause = f"this GPU's architecture is not among ONNX Runtime's: {BUILD.gpus}"
    else:
        cause = f"CUDA {BUILD.cuda} does not start"
    return f"{cause} (ONNX Runtime said: {said})"
