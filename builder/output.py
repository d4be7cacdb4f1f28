"""The copy of a model folder in OUT_DIR, with its report."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchcrate.builder import cache
from torchcrate.builder.errors import InputError
from torchcrate.builder.model.result import Export, folder_name
from torchcrate.serving.errors import FolderError
from torchcrate.serving.folder import INFO_FILE, ModelFolder

REPORT_FILE = "report.json"


def check(out_dir: Path) -> None:
    nearest = next(path for path in (out_dir, *out_dir.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"OUT_DIR={out_dir}: {nearest} is a file.", "Name a folder.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"OUT_DIR={out_dir}: this user cannot write in {nearest}.", "Name another folder.")


def artifact_path(out_dir: Path, export: Export) -> Path:
    return out_dir / folder_name(export.folder.info) / export.folder.info.file


def publish(out_dir: Path, export: Export, report: Mapping[str, Any]) -> None:
    """Other files in the folder stay. It never holds a mix of two models with a `model.json`."""
    target = artifact_path(out_dir, export).parent
    sources = [export.folder.model_file, *export.folder.companions]
    target.mkdir(parents=True, exist_ok=True)
    with cache.locked(f"output-{cache.key_of(target.resolve())}"):
        changed = not all(_same(source, target / source.name) for source in sources)
        if changed:
            _replace(sources, target)
        # A report that also tells of the image is worth more than one of the export alone.
        if changed or "image" in report or not (target / REPORT_FILE).exists():
            cache.write_atomically(target / REPORT_FILE, json.dumps(report, indent=1, default=str) + "\n")


def _same(source: Path, copy: Path) -> bool:
    return copy.is_file() and cache.file_sha256(source) == cache.file_sha256(copy)


def _replace(sources: list[Path], target: Path) -> None:
    staged = {source.name: target / f".{source.name}.partial" for source in sources}
    try:
        for source in sources:
            shutil.copyfile(source, staged[source.name])
        outdated = [target / INFO_FILE]
        with suppress(FolderError):
            outdated += [file for file in ModelFolder.open(target).companions if file.parent == target]
        for file in outdated:
            file.unlink(missing_ok=True)
        for name in sorted(staged, key=lambda name: name == INFO_FILE):
            staged[name].replace(target / name)
    finally:
        for partial in staged.values():
            partial.unlink(missing_ok=True)
