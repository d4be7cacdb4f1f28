"""A venv for each peer, in the user's cache. It borrows the project's torch, so that all run the same one."""

import json
import sys
import sysconfig
from pathlib import Path

from torchcrate.builder import cache, progress

from .processes import HOME, run


def python_with(packages: tuple[str, ...]) -> Path:
    """pip sees the borrowed packages, and installs into the venv only what is missing or conflicts."""
    borrowed = sysconfig.get_path("purelib")
    folder = HOME / f"{packages[0]}-{cache.key_of(packages, borrowed, sys.version)[:8]}"
    python, stamp = folder / "bin" / "python", folder / "installed"
    if not stamp.exists():
        HOME.mkdir(parents=True, exist_ok=True)
        with progress.step(f"Installing {packages[0]} into {folder}"):
            run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], HOME)
            own = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
            (own / "project.pth").write_text(f"{borrowed}\n")
            run([python, "-m", "pip", "install", "--quiet", "--no-input", *packages], HOME)
        stamp.touch()
    return python


def version(python: Path, package: str) -> str:
    code = f"import importlib.metadata as m; print(m.version({json.dumps(package)}))"
    return run([python, "-c", code], HOME).strip()
