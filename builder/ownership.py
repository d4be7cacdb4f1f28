"""Which files a command may replace: never one of its inputs, and unasked only what torchcrate wrote."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from torchcrate.builder import cache
from torchcrate.builder.errors import InputError

RECORD_FILE = ".torchcrate-files.json"
_BEING_WRITTEN = "being written"

# Files and folders that a command reads, each by what the user calls it.
Inputs = Mapping[str, Path]


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name and link that leads to one file."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_dev, stat.st_ino


def inputs_among(targets: Iterable[Path], inputs: Inputs) -> dict[Path, str]:
    existing = {identity: target for target in targets if (identity := _identity(target))}
    if not existing:
        return {}
    return {
        existing[identity]: name
        for name, path in inputs.items()
        # A subfolder may be a link, which `**` alone would not follow.
        for file in ([*path.glob("*"), *path.glob("*/**/*")] if path.is_dir() else [path])
        if (identity := _identity(file)) is not None and identity in existing
    }


def refuse_inputs(targets: Iterable[Path], inputs: Inputs, option: str) -> None:
    for target, name in inputs_among(targets, inputs).items():
        raise InputError(
            f"This would overwrite {target}, which is one of the command's inputs ({name}).",
            f"Give another {option}.",
        )


def not_ours(path: Path, option: str) -> InputError:
    return InputError(
        f"{path} is in the way: torchcrate did not write it, or it was changed since.",
        f"Move or delete it, or give another {option}.",
    )


class Record:
    """The hashes of what torchcrate wrote in a folder. They lie in that folder, and move with it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.hashes: dict[str, str] = {}
        with suppress(OSError, ValueError, AttributeError, RecursionError):
            stored = json.loads((folder / RECORD_FILE).read_bytes())
            self.hashes = {name: digest for name, digest in stored.items() if _is_inside(name)}

    def adopt(self, names: Iterable[str]) -> None:
        """Take these files as ours, as they are. Version 0.1.0 kept no record."""
        files = {name: self.folder / name for name in names if _is_inside(name)}
        self.hashes |= {name: cache.file_sha256(file) for name, file in files.items() if file.is_file()}

    def owns(self, name: str) -> bool:
        path, digest = self.folder / name, self.hashes.get(name)
        return bool(digest) and path.is_file() and digest in (_BEING_WRITTEN, cache.file_sha256(path))

    def refuse_others(self, names: Iterable[str], inputs: Inputs, option: str) -> None:
        """Raise unless each of these may be written."""
        present = [name for name in names if os.path.lexists(self.folder / name)]
        refuse_inputs([self.folder / name for name in present], inputs, option)
        for name in present:
            if not self.owns(name):
                raise not_ours(self.folder / name, option)

    @contextmanager
    def writing(self, names: Iterable[str]) -> Iterator[None]:
        """Whatever an interrupted run leaves under these names is still ours."""
        claimed = dict.fromkeys(names, _BEING_WRITTEN)
        self.hashes |= claimed
        self.save()
        yield
        self.adopt(claimed)
        self.hashes = {name: digest for name, digest in self.hashes.items() if (self.folder / name).exists()}
        self.save()

    def save(self) -> None:
        text = json.dumps(self.hashes, indent=1, sort_keys=True)
        cache.write_atomically(self.folder / RECORD_FILE, text + "\n")


def _is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts
