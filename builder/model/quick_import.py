"""Imports torchvision in half the time.

One module of torchvision takes a single function from torch's compiler, and so loads all of the compiler
and sympy. That function is called only for a deterministic backward pass, which an export never runs.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_COMPILER_UTILITIES = "torch._dynamo.utils"


class _Deferred(ModuleType):
    """Serves one `from ... import`, and leaves the real module to whoever comes next."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(_COMPILER_UTILITIES) is self:
            del sys.modules[_COMPILER_UTILITIES]

        def real() -> Any:
            return getattr(importlib.import_module(_COMPILER_UTILITIES), name)

        return (lambda *arguments: real()(*arguments)) if name == "is_compile_supported" else real()


def import_torchvision() -> None:
    deferred = sys.modules.setdefault(_COMPILER_UTILITIES, _Deferred(_COMPILER_UTILITIES))
    try:
        importlib.import_module("torchvision")
    finally:
        if isinstance(deferred, _Deferred) and sys.modules.get(_COMPILER_UTILITIES) is deferred:
            del sys.modules[_COMPILER_UTILITIES]
