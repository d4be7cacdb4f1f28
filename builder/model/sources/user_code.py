"""Importing the user's code, and noting every file that it depends on."""

import importlib
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.torch
import torch

from torchcrate.builder.model.sources.draft import replaced

# Their versions are part of the export's key already.
_VERSIONED = {"torch", "torchvision", "torchcrate", "numpy", "sympy", "mpmath", *sys.stdlib_module_names}
_INSTALLED = tuple(
    f"{Path(sysconfig.get_path(name)).resolve()}{os.sep}" for name in ("stdlib", "purelib", "platlib")
)
_NOT_INPUTS = ("/proc/", "/sys/", "/dev/", "/etc/")

_opened: list[set[str]] = []
_own_modules: set[str] = set()


def import_source(where: Path | str) -> ModuleType:
    """Import as Python would when run here, with a file's neighbours and package in reach."""
    _put_on_path(Path.cwd())
    if isinstance(where, str):
        return importlib.import_module(where)
    path = where.resolve()
    root, packages = path.parent, list[str]()
    _put_on_path(root)
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, packages = root.parent, [root.name, *packages]
    if packages and path.stem.isidentifier():
        _put_on_path(root)
        return importlib.import_module(".".join([*packages, path.stem]).removesuffix(".__init__"))
    # The name goes into the TorchScript file, and must not hide a module that is in use.
    name = re.sub(r"\W|^(?=\d)", "_", path.stem, flags=re.ASCII)
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    found = importlib.util.spec_from_file_location(name, path)
    assert found is not None and found.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def _put_on_path(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()


@contextmanager
def watching(afresh: bool = True) -> Iterator[set[Path]]:
    """The set holds, afterwards, the modules that were imported and the files that were read."""
    _listen()
    # In a process that loads twice, an edit in between must take effect.
    while afresh and _own_modules:
        sys.modules.pop(_own_modules.pop(), None)
    before = set(sys.modules)
    files: set[Path] = set()
    _opened.append(opened := set[str]())
    try:
        with ExitStack() as stack:
            # Bytecode is matched to its source by size and whole seconds, so it can hide an edit.
            stack.enter_context(replaced(sys, "dont_write_bytecode", True))
            # These open their files outside Python, where the audit hook does not see it.
            for owner, name in (
                (safetensors, "safe_open"),
                (safetensors.torch, "safe_open"),
                (torch.jit, "load"),
            ):
                stack.enter_context(replaced(owner, name, _noting(getattr(owner, name))))
            yield files
    finally:
        _opened.pop()
        files.update(_imported(set(sys.modules) - before))
    read = (Path(name).resolve() for name in opened if not name.endswith(".pyc"))
    files.update(
        path for path in read if path.is_file() and not str(path).startswith(_INSTALLED + _NOT_INPUTS)
    )


def _imported(names: set[str]) -> Iterator[Path]:
    for name in names:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if name.partition(".")[0] not in _VERSIONED and isinstance(file, str) and Path(file).is_file():
            path = Path(file).resolve()
            if not str(path).startswith(_INSTALLED):
                _own_modules.add(name)
            yield path


def _note(file: object) -> None:
    if _opened and isinstance(file, str | bytes | os.PathLike):
        _opened[-1].add(os.path.abspath(os.fsdecode(file)))  # noqa: PTH100 (no system call inside the hook)


def _noting(opener: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*arguments: Any, **keywords: Any) -> Any:
        _note(next(iter([*arguments, *keywords.values()]), None))
        return opener(*arguments, **keywords)

    return noted


@cache
def _listen() -> None:
    """An audit hook cannot be removed, so there is one for the life of the process."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            _note(arguments[0])

    sys.addaudithook(hook)
