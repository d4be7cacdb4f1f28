"""Finds and reads the pictures in folders as people have them."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchcrate.preprocessing import formats
from torchcrate.preprocessing.errors import LimitError
from torchcrate.serving.predict.shard import WHOLE, Shard

# What Windows, macOS, Linux and Synology's file servers leave behind under names without a leading dot.
_SYSTEM_NAMES = {
    *(b"thumbs.db", b"ehthumbs.db", b"desktop.ini", b"$recycle.bin", b"system volume information"),
    *(b"__macosx", b"icon\r", b"lost+found", b"@eadir", b"#recycle"),
}
# A file that is named so and cannot be decoded is a failure, whatever it holds.
_PICTURE_SUFFIXES = {
    *("jpg", "jpeg", "jpe", "jfif", "png", "apng", "webp", "avif", "tif", "tiff", "bmp", "gif"),
    *("pbm", "pgm", "ppm", "pnm", "heic", "heif", "hif", "jxl", "jp2", "tga", "exr", "dcm"),
    *("dng", "cr2", "cr3", "nef", "arw", "orf", "raf", "rw2"),
}


class Skipped(Exception):
    """The file is no picture. The message is its kind, for counting."""


@dataclass(frozen=True)
class Entry:
    """A file, or a folder that is not entered."""

    path: str
    named: bool = False  # by the user, and so read whatever it is
    problem: Skipped | OSError | None = None

    def read(self, limit: int) -> bytes:
        """Raises Skipped, OSError or LimitError."""
        if self.problem:
            raise self.problem
        path = Path(self.path)
        if self.named:
            return path.read_bytes()
        if stat.S_ISDIR((status := path.stat()).st_mode):
            raise OSError("it was not a folder when its own folder was listed")
        # Opening a pipe would wait for a writer.
        if not stat.S_ISREG(status.st_mode):
            raise Skipped("pipe, socket or device")
        with path.open("rb") as file:
            suffix = path.suffix[1:].lower()
            if suffix not in _PICTURE_SUFFIXES and not formats.is_picture(file.peek()):
                raise Skipped("not a picture")
            if status.st_size > limit:
                raise LimitError(
                    f"The file has {status.st_size:,} bytes, and the limit is {limit:,} "
                    "(TORCHCRATE_DECODE_MEMORY_MB). Scale the picture down."
                )
            return file.read()


def entries(paths: Sequence[Path], shard: Shard = WHOLE) -> Iterator[Entry]:
    """The shard's part of `paths`, with each folder's contents in its place, by the bytes of their names."""
    for path in paths:
        if path.is_dir():
            yield from _walk(os.fsencode(path), b"", (path.resolve(),), shard)
        elif shard.holds(os.fsencode(path)):
            yield Entry(str(path), named=True)


def _walk(folder: bytes, within: bytes, entered: tuple[Path, ...], shard: Shard) -> Iterator[Entry]:
    """`within` is the folder's path below the user's. `entered` has the real paths that lead to it."""
    try:
        names, folders = _listed(folder)
    except OSError as error:
        # Every shard says so, since any of them may have pictures in it.
        yield Entry(os.fsdecode(folder), problem=error)
        return
    for name in names:
        path, problem = folder.rstrip(b"/") + b"/" + name, None
        if name.startswith(b".") or name.lower() in _SYSTEM_NAMES:
            problem = Skipped(f"hidden or system {'folder' if name in folders else 'file'}")
        elif name in folders:
            real = Path(os.fsdecode(path)).resolve()
            if not any(outer.is_relative_to(real) for outer in entered):
                yield from _walk(path, within + name + b"/", (*entered, real), shard)
                continue
            problem = Skipped("link to a folder above")
        if shard.holds(within + name):
            yield Entry(os.fsdecode(path), problem=problem)


def _listed(folder: bytes) -> tuple[list[bytes], set[bytes]]:
    """The sorted names, and those of folders. Nothing else is kept, as there may be millions."""
    names, folders = [], set()
    with os.scandir(folder) as listing:
        for item in listing:
            names.append(item.name)
            # A link that leads nowhere counts as a file, and fails when it is read.
            with suppress(OSError):
                if item.is_dir():
                    folders.add(item.name)
    names.sort()
    return names, folders
