"""Deterministic tar streams: the same files give the same bytes, on any machine."""

import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

from torchcrate.builder.errors import StepError

# Small enough for the CPU's cache; larger pieces also fragment each thread's heap.
CHUNK = 1 << 18
# Not 0, which some tools read as "no time", and late enough for a zip file to hold.
EPOCH = 946684800
EPOCH_TEXT = "2000-01-01T00:00:00Z"


@dataclass(frozen=True)
class Member:
    path: str
    size: int
    chunks: Callable[[], Iterable[bytes]]
    executable: bool = False

    def under(self, folder: str) -> "Member":
        return replace(self, path=f"{folder}/{self.path}")


def _read(source: Path, start: int, size: int) -> Iterator[bytes]:
    with source.open("rb", buffering=0) as file:
        file.seek(start)
        while size and (chunk := file.read(min(CHUNK, size))):
            size -= len(chunk)
            yield chunk


def from_bytes(path: str, data: bytes, executable: bool = False) -> Member:
    return Member(path, len(data), lambda: [data], executable)


def from_disk(path: str, source: Path, executable: bool = False) -> Member:
    return Member(path, source.stat().st_size, lambda: _read(source, 0, source.stat().st_size), executable)


def members(archive: Path) -> list[Member]:
    """The regular files of an uncompressed tar, read only when asked."""
    with tarfile.open(archive, "r:", encoding="utf-8") as opened:
        return [
            Member(m.name, m.size, partial(_read, archive, m.offset_data, m.size), bool(m.mode & 0o100))
            for m in opened
            if m.isfile()
        ]


def _header(path: str, kind: bytes, mode: int, size: int = 0) -> bytes:
    info = tarfile.TarInfo(path)
    info.type, info.mode, info.size, info.mtime = kind, mode, size, EPOCH
    return info.tobuf(tarfile.GNU_FORMAT, "utf-8")


def _pieces(files: Iterable[Member], folders: Iterable[str]) -> Iterator[bytes]:
    entries: dict[str, Member | None] = {file.path: file for file in files}
    entries |= dict.fromkeys(folders)
    entries |= {str(parent): None for path in entries for parent in PurePosixPath(path).parents[:-1]}
    for path in sorted(entries, key=lambda path: path.split("/")):
        if (file := entries[path]) is None:
            yield _header(path, tarfile.DIRTYPE, 0o755)
            continue
        yield _header(path, tarfile.REGTYPE, 0o755 if file.executable else 0o644, file.size)
        written = 0
        for chunk in file.chunks():
            written += len(chunk)
            yield chunk
        if written != file.size:
            raise StepError(f"{path} changed while it was being read.", "Run the command again.")
        yield bytes(-file.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def stream(files: Iterable[Member], folders: Iterable[str] = ()) -> Iterator[bytes]:
    """Sorted, owned by root, with every parent folder. No chunk is empty, which would end an HTTP body."""
    return filter(None, _pieces(files, folders))
