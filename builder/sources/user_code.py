"""Importing the user's code as it is on disk."""

import atexit
import importlib
import importlib.util
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from unittest import mock

_INSTALLED = {"site-packages", "dist-packages"}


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
    found = importlib.util.spec_from_file_location(name, path, loader=_SourceLoader(name, str(path)))
    assert found is not None and found.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def reach_beside(path: Path) -> None:
    """Let a pickle import its classes from the current folder, or else from its own."""
    _put_on_path(path.resolve().parent)
    _put_on_path(Path.cwd())


@contextmanager
def as_main(module: ModuleType) -> Iterator[None]:
    """A script pickles its own classes as those of `__main__`."""
    before, sys.modules["__main__"] = sys.modules["__main__"], module
    try:
        yield
    finally:
        sys.modules["__main__"] = before


def keep_offline() -> None:
    """For a worker whose model may import Ultralytics, which would report its use and install packages.

    They are not set for every process: a program that imports torchcrate may train with Ultralytics too.
    """
    # It rewrites its settings file as it is imported, so it gets another than the user's.
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ["YOLO_CONFIG_DIR"] = str(scratch_folder())


def scratch_folder() -> Path:
    """A new folder that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="torchcrate-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _put_on_path(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()


@contextmanager
def without_bytecode() -> Iterator[None]:
    """Python matches a .pyc file to its source by size and whole seconds, so it can hide an edit."""
    sys.meta_path.insert(0, finder := _SourceFinder())
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        sys.meta_path.remove(finder)


class _SourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _SourceFinder:
    """Installed packages keep their bytecode: compiling them would take many seconds."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] in sys.stdlib_module_names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (found := finder.find_spec(name, path, target)):
                loader = found.loader
                if type(loader) is SourceFileLoader and _INSTALLED.isdisjoint(Path(loader.path).parts):
                    found.loader = _SourceLoader(name, loader.path)
                return found
        return None
