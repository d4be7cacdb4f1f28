"""Runs in the base container, so that the bytecode is that Python's own: compile_bytecode.py LIBRARY OUT."""

import importlib.util
import py_compile
import sys
import sysconfig
import warnings
from contextlib import suppress
from pathlib import Path

_NEVER_IMPORTED = {
    "test",
    "tests",
    "idlelib",
    "tkinter",
    "turtledemo",
    "lib2to3",
    "site-packages",
    "pydoc_data",
}


def main(library: Path, out: Path) -> None:
    warnings.simplefilter("ignore")
    modes = py_compile.PycInvalidationMode
    # Slim bases ship the standard library without bytecode. It is checked, as an upgrade may change it.
    roots = {library: modes.UNCHECKED_HASH, Path(sysconfig.get_path("stdlib")).resolve(): modes.CHECKED_HASH}
    for root, mode in roots.items():
        for source in sorted(root.rglob("*.py")):
            compiled = importlib.util.cache_from_source(str(source))
            if _NEVER_IMPORTED & set(source.relative_to(root).parts) or Path(compiled).exists():
                continue
            # Some files are for newer Pythons, and are never imported on this one.
            with suppress(py_compile.PyCompileError):
                py_compile.compile(str(source), f"{out}{compiled}", doraise=True, invalidation_mode=mode)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
