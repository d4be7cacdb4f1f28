"""The settings in which two model folders differ."""

import hashlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torchcrate.builder import progress
from torchcrate.serving import runtimes
from torchcrate.serving.errors import FolderError
from torchcrate.serving.folder import INFO_FILE, ModelFolder


@dataclass(frozen=True)
class Setting:
    """`a` and `b` are JSON values."""

    name: str
    a: Any
    b: Any


def folder_of(path: Path) -> ModelFolder | None:
    """The folder itself, or the one whose model file this is. A checkpoint that lies in one has none."""
    if path.is_dir():
        return ModelFolder.open(path)
    if not (path.parent / INFO_FILE).exists():
        return None
    try:
        folder = ModelFolder.open(path)
    except FolderError as error:  # other tools write files of that name too
        progress.log.debug("%s", error)
        return None
    return folder if folder.info.file == path.name else None


def differences(a: ModelFolder, b: ModelFolder) -> list[Setting]:
    one, two = _settings(a), _settings(b)
    return [Setting(name, one[name], two[name]) for name in one if one[name] != two[name]]


def _settings(folder: ModelFolder) -> dict[str, Any]:
    info = folder.info
    return {
        **{f"recipe.{name}": value for name, value in asdict(info.recipe).items()},
        "task": info.task,
        "probabilities": info.probabilities,
        "outputs": [f"{spec.name} {list(spec.shape[1:])}" for spec in info.outputs],
        "labels": info.labels,
        "hooks": _hooks(folder),
        "requirements": sorted(info.requirements),
        "format": info.format,
        "runtime": info.runtime or next(iter(runtimes.names_for(info.format)), None),
        "precision": info.precision,
        "device": info.device,
        "batch_size": info.batch_size,
    }


def _hooks(folder: ModelFolder) -> dict[str, Any] | None:
    """By the file's content as it is now, whatever its name."""
    if not (hooks := folder.info.hooks):
        return None
    sha256 = "missing"
    with suppress(OSError):
        sha256 = hashlib.sha256((folder.path / hooks.name).read_bytes()).hexdigest()
    return {"functions": hooks.functions, "sha256": sha256}
