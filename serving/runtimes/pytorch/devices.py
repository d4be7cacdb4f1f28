"""Why torch cannot use a GPU. Imports torch only where a driver may be present."""

import os
import re
import warnings

from torchcrate.serving.errors import last_line
from torchcrate.serving.runtimes import nvidia_driver


def gpu_problem() -> str | None:
    """Why torch cannot compute on a GPU here, or None if it can."""
    if absence := nvidia_driver.absence():
        return absence
    try:
        import torch
    except ModuleNotFoundError:
        return "torch is not installed"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    try:
        with warnings.catch_warnings(action="ignore"):
            # Unlike is_available, running a kernel also finds a GPU that this build has no code for.
            torch.ones(1, device="cuda").add_(1).item()
    except (RuntimeError, AssertionError) as error:
        return name_the_cause(last_line(error), torch.version.cuda, " ".join(torch.cuda.get_arch_list()))
    return None


def name_the_cause(said: str, cuda: str, architectures: str) -> str:
    """From what CUDA said, its version, and the GPU architectures that torch was built for."""
    if nvidia_driver.is_too_old(said):
        cause = f"the NVIDIA driver is too old for CUDA {cuda}; update it, or build with an older CUDA"
    elif "no kernel image" in said:
        cause = (
            f"this GPU's architecture is not among torch's for CUDA {cuda} ({architectures}); "
            "build with a CUDA that supports it"
        )
    elif re.search("No CUDA GPUs|no CUDA-capable device|no NVIDIA driver", said):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cause = "no device is visible" + (
            "" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible!r}"
        )
    else:
        cause = f"CUDA {cuda} does not start"
    return f"{cause} (CUDA said: {said})"
