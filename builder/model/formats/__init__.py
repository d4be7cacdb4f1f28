"""Writes a model file. A format is the module of its name here, with a `FORMAT`.

These modules import torch inside their functions, because settings are checked without it.
"""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.model import ModelSettings

if TYPE_CHECKING:
    from torchcrate.builder.model.job import Job


@dataclass(frozen=True)
class Written:
    """What a format knows about the file that it wrote.

    `requires` are the packages that load it. `portable` says how it was shown to run on a GPU as well.
    `fixed_tf32` marks a file whose kernels ignore the switch that turns TF32 off.
    """

    requires: tuple[str, ...]
    portable: str | None = None
    fixed_tf32: bool = False
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Format:
    """`write` raises a TorchcrateError when its method does not suit the model; the next one is then tried.

    `tensors` gives the saved parameters and buffers, from the file's path and the model that the server's
    backend loaded from it. `complete` is False for a format that drops those which are never used.
    """

    suffix: str
    methods: Callable[["Job"], tuple[str, ...]]
    write: Callable[["Job", str, Path], Written]
    tensors: Callable[[Path, Any], dict[str, Any]]
    complete: bool = True
    packages: tuple[str, ...] = ()  # needed to write it, beyond torch; the extra has the format's name
    check: Callable[[ModelSettings], None] = lambda settings: None


def named(name: str) -> Format:
    found: Format = importlib.import_module(f"{__name__}.{name}").FORMAT
    return found


def check(settings: ModelSettings) -> None:
    chosen = named(settings.format)
    chosen.check(settings)
    if settings.precision == "fp16" and settings.device == "cpu":
        raise InputError(
            "PRECISION=fp16 does not go with DEVICE=cpu: most CPUs have no fp16 arithmetic, "
            "so the model would run many times slower than in fp32.",
            "Use PRECISION=fp32 or bf16 with DEVICE=cpu, or PRECISION=fp16 with DEVICE=gpu.",
        )
    if settings.method != "auto" and settings.format != "torchscript":
        raise InputError(
            f"METHOD={settings.method} is a way to make TorchScript, and FORMAT is {settings.format}.",
            "Leave METHOD out, or use FORMAT=torchscript.",
        )
    if missing := [name for name in chosen.packages if importlib.util.find_spec(name) is None]:
        raise InputError(
            f"FORMAT={settings.format} needs {', '.join(missing)}.",
            f"Install them: pip install 'torchcrate[{settings.format}]'",
        )
