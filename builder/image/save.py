"""Writing an image to an archive, for `docker load`, `kind load image-archive` and air-gapped sites."""

import json
import os
import tarfile
from pathlib import Path
from typing import Any

from torchcrate.builder import cache, ownership, progress
from torchcrate.builder.errors import InputError
from torchcrate.builder.image.engine import docker_api
from torchcrate.builder.image.engine.archive import docker_archive
from torchcrate.builder.image.layers import counted
from torchcrate.builder.image.metadata import MODEL_LABEL
from torchcrate.builder.image.types import Image


def check_destination(path: Path) -> None:
    """`path` is the archive, or a folder for it."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is neither a file nor a folder.", "Give a file's name, such as model.tar.")
    places = path.absolute().parents if path.is_file() else (path, *path.absolute().parents)
    folder = next(place for place in places if place.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write {path}: {folder} is not a writable folder.", "Give another path.")


def refuse_other_file(path: Path) -> None:
    """For a name that the user did not choose."""
    if os.path.lexists(path) and not _is_our_archive(path):
        raise ownership.not_ours(path, "ARCHIVE")


def _is_our_archive(path: Path) -> bool:
    """One image, with torchcrate's label."""

    def read(name: str) -> Any:
        file = archive.extractfile(name)
        return file and json.load(file)

    if not path.is_file():
        return False
    try:
        with tarfile.open(path, "r:") as archive:
            [manifest] = read("manifest.json")
            return MODEL_LABEL in read(manifest["Config"])["config"]["Labels"]
    except (tarfile.TarError, ValueError, KeyError, TypeError):
        return False


def write(image: Image, path: Path) -> None:
    """The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    name = str(image.reference)
    pieces = docker_archive(image.content, [name]) if image.content else docker_api.connect().save(name)
    partial = path.with_name(f".{path.name}.partial")
    with cache.locked(f"save-{cache.key_of(path.resolve())}"):
        try:
            partial.unlink(missing_ok=True)
            cache.require_space(
                path.parent, image.size, "the archive", "or give ARCHIVE a path on a larger disk"
            )
            with progress.step(f"Writing {path}", image.size) as step, partial.open("wb") as file:
                file.writelines(counted(pieces, step))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
