"""Which CUDA goes into an image: the build of torch, from the table in `cuda.json`, or a runtime's own."""

import json
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from torchcrate.builder.errors import InputError
from torchcrate.serving.folder import Target
from torchcrate.serving.runtimes.base import Runtime

_TABLE = json.loads(Path(__file__).with_suffix(".json").read_bytes())
# Before these, the default index's Arm wheels had no CUDA.
_ARM_CPU_ONLY = ("2.9", "2.10")


@dataclass(frozen=True)
class TorchBuild:
    """`variant` names a part of PyTorch's own index (`cpu`, `cu126`); None is the default index's build."""

    variant: str | None
    cuda: str | None = None
    minimum_driver: int | None = None
    gpus: str | None = None


def _series() -> str:
    return ".".join(metadata.version("torch").split(".")[:2])


def _dotted(cuda: str) -> str:
    digits = cuda.removeprefix("cu").replace(".", "")
    return f"{digits[:2]}.{digits[2:]}"


def index_default() -> str | None:
    """The CUDA version of the installed torch's release in the default index."""
    known = _TABLE["torch"].get(_series())
    return str(known["default"]) if known else None


def minimum_driver(cuda: str) -> int:
    return int(_TABLE["cuda"][cuda]["driver"])


def image_build(runtime: Runtime, device: Target, asked: str | None, platform: str) -> TorchBuild:
    """Refuses a CUDA or platform that the runtime has no build for."""
    if not (own := runtime.build_for(device)):
        return torch_build(device, asked, platform)
    if asked and _dotted(asked) != own.cuda:
        raise InputError(
            f"CUDA={asked}: the image's {runtime.title} is built for CUDA {own.cuda} only.",
            "Leave CUDA out, or use FORMAT=torchscript.",
        )
    if platform != "linux/amd64":
        raise InputError(
            f"PLATFORM={platform}: a gpu image with {runtime.title} is built for linux/amd64 only.",
            "Use PLATFORM=linux/amd64, DEVICE=cpu or FORMAT=torchscript.",
        )
    return TorchBuild(None, own.cuda, minimum_driver(own.cuda), own.gpus)


def torch_build(device: Target, asked: str | None, platform: str) -> TorchBuild:
    """For the installed torch, which exports the model. Refuses a CUDA that PyTorch has no build for."""
    wanted = asked and _dotted(asked)
    if device == "cpu":
        if wanted:
            raise InputError(f"CUDA={asked} has no use with DEVICE=cpu.", "Leave out one of the two.")
        return TorchBuild("cpu")
    series = _series()
    if series not in _TABLE["torch"]:
        if wanted:
            raise InputError(
                f"CUDA={asked}: this torchcrate knows no CUDA variants of torch {series}.",
                f"Leave CUDA out, upgrade torchcrate, or use torch {', '.join(_TABLE['torch'])}.",
            )
        return TorchBuild(None)
    known = _TABLE["torch"][series]
    # Whoever installed 2.14.1+cu126 most likely has a driver or a GPU that needs it.
    installed = _dotted(metadata.version("torch").partition("+")[2])
    cuda = wanted or (installed if installed in known["variants"] else known["default"])
    if cuda not in known["variants"]:
        others = [name for name, row in _TABLE["torch"].items() if cuda in row["variants"]]
        raise InputError(
            f"CUDA={asked}: torch {series} has no build for CUDA {cuda}.",
            f"Choose one of {', '.join(known['variants'])}"
            + (f", or install torch {', '.join(others)}." if others else "."),
        )
    arm = platform == "linux/arm64"
    in_default_index = cuda == known["default"] and not (arm and series in _ARM_CPU_ONLY)
    facts = _TABLE["cuda"][cuda]
    variant = None if in_default_index else f"cu{cuda.replace('.', '')}"
    return TorchBuild(variant, cuda, facts["driver"], None if arm else facts["gpus"])
