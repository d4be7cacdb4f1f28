"""A build context on disk, for plain `docker build`."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from torchcrate.builder import cache, ownership
from torchcrate.builder.errors import InputError
from torchcrate.builder.image.dockerfile import Dockerfile
from torchcrate.builder.image.types import Layer

_MARK = ".torchcrate-context"
_OPTION = "folder to --context"


def check(folder: Path, inputs: ownership.Inputs) -> None:
    if folder.exists() and not (folder / _MARK).exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"--context {folder} holds other files.", "Name a new or empty folder.")
    _record(folder).refuse_others(_always_replaced(folder), inputs, _OPTION)


def write(dockerfile: Dockerfile, layers: Sequence[Layer], folder: Path, inputs: ownership.Inputs) -> None:
    """Write what `docker build` needs, replacing an earlier context in that folder."""
    # The template may lie in this folder, and then its files are no copies.
    originals = {
        path for path, file in dockerfile.files.items() if (folder / path).resolve() == file.resolve()
    }
    files = [file for file in dockerfile.context_files(layers) if file.path not in originals]
    record = _record(folder)
    replaced = dict.fromkeys([*_always_replaced(folder), *(file.path for file in files)])
    record.refuse_others(replaced, inputs, _OPTION)
    copies = [name for name in record.hashes.keys() - replaced.keys() - originals if record.owns(name)]
    needed = ownership.inputs_among([folder / name for name in copies], inputs)
    outdated = [name for name in copies if folder / name not in needed]
    record.hashes = {name: record.hashes[name] for name in (*replaced, *outdated) if name in record.hashes}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()
    with record.writing(file.path for file in files):
        # The Dockerfile goes first and comes last, so that a half-written context does not build.
        for name in (*replaced, *outdated):
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder / "layers", ignore_errors=True)
        cache.require_space(
            folder, sum(layer.size for layer in layers), "the build context", "or name another folder"
        )
        for layer in layers:
            (folder / "layers" / layer.name).mkdir(parents=True)
        for file in reversed(files):
            (path := folder / file.path).parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as out:
                out.writelines(file.chunks())
            path.chmod(0o755 if file.executable else 0o644)
    # COPY keeps modes, and the user's umask must not hide files from the image's user.
    for directory, _, _ in os.walk(folder / "layers"):
        Path(directory).chmod(0o755)


def _always_replaced(folder: Path) -> list[str]:
    """Nothing else can stay under `layers`: it would go into the image."""
    layers = folder / "layers"
    files = (path for path in (layers, *layers.rglob("*")) if path.is_symlink() or path.is_file())
    return ["Dockerfile", *(path.relative_to(folder).as_posix() for path in files)]


def _record(folder: Path) -> ownership.Record:
    record = ownership.Record(folder)
    # Version 0.1.0 kept only the names of the template's files, in the mark.
    if not record.hashes and (mark := folder / _MARK).exists():
        record.adopt([*_always_replaced(folder), *mark.read_text(encoding="utf-8").splitlines()])
    return record
