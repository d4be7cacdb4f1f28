"""Prints what the checks run on, as a Markdown list. Fails if that is no GPU, unless in a rehearsal."""

import platform
import subprocess
import sys

from torchcrate import __version__
from torchcrate.builder.installed import version_of
from torchcrate.serving import cpus
from torchcrate.serving.runtimes.pytorch.devices import gpu_problem

_PACKAGES = ("torch", "torchvision", "onnxruntime", "onnxruntime-gpu", "onnxscript", "numpy", "pillow")


def _said(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except OSError:
        return f"unknown, as there is no {command[0]}"
    return "; ".join(done.stdout.splitlines()) if done.returncode == 0 else "unknown"


def main() -> int:
    # One line at a time, so that a driver that hangs leaves the earlier ones.
    print(f"- torchcrate {__version__}, commit {_said('git', 'describe', '--always', '--dirty')}")
    print(f"- {platform.platform()}, {cpus.available()} cores, Python {platform.python_version()}")
    print("- " + ", ".join(f"{name} {version_of(name) or 'not installed'}" for name in _PACKAGES))
    print(f"- Driver: {_said('nvidia-smi', '--query-gpu=driver_version', '--format=csv,noheader')}")
    import torch

    print(f"- torch's CUDA: {torch.version.cuda}")
    if problem := gpu_problem():
        print(f"- GPU: none, as {problem}")
        return 0 if "--rehearse" in sys.argv else 1
    gpu = torch.cuda.get_device_properties(0)
    print(f"- GPU: {gpu.name}, sm {gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB")
    print(f"- cuDNN: {torch.backends.cudnn.version()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
