"""Deterministic tar streams: the same files give the same bytes, on any machine."""

import io
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from torchcrate.builder.errors import StepError

# Small enough for the CPU's cache; larger pieces also fragment each thread's heap.
CHUNK = 1 << 18
# Not 0, which some tools read as "no time", and late enough for a zip file to hold.
EPOCH = 946684800
EPOCH_TEXT = "2000-01-01T00:00:00Z"


@dataclass(frozen=True)
class File:
    path: str
    size: int
    chunks: Callable[[], Iterable[bytes]]
    executable: bool = False

    def under(self, folder: str) -> "File":
        return replace(self, path=f"{folder}/{self.path}")


def read_chunks(source: Path, start: int = 0, size: int | None = None) -> Iterator[bytes]:
    with source.open("rb", buffering=0) as file:
        left = source.stat().st_size - start if size is None else size
        file.seek(start)
        while left and (chunk := file.read(min(CHUNK, left))):
            left -= len(chunk)
            yield chunk


def from_bytes(path: str, data: bytes, executable: bool = False) -> File:
    return File(path, len(data), lambda: [data], executable)


def from_disk(path: str, source: Path, executable: bool = False) -> File:
    return File(path, source.stat().st_size, lambda: read_chunks(source), executable)


def members(archive: Path) -> list[File]:
    """The regular files of an uncompressed tar, read only when asked."""

    def as_file(member: tarfile.TarInfo) -> File:
        return File(
            member.name,
            member.size,
            lambda: read_chunks(archive, member.offset_data, member.size),
            bool(member.mode & 0o100),
        )

    with tarfile.open(archive, "r:", encoding="utf-8") as opened:
        return [as_file(member) for member in opened if member.isfile()]


def _header(path: str, kind: bytes, mode: int, size: int = 0) -> bytes:
    info = tarfile.TarInfo(path)
    info.type, info.mode, info.size, info.mtime = kind, mode, size, EPOCH
    return info.tobuf(tarfile.GNU_FORMAT, "utf-8")


def _pieces(files: Iterable[File], folders: Iterable[str]) -> Iterator[bytes]:
    entries: dict[str, File | None] = {file.path: file for file in files}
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


def stream(files: Iterable[File], folders: Iterable[str] = ()) -> Iterator[bytes]:
    """Sorted, owned by root, with every parent folder. No chunk is empty, which would end an HTTP body."""
    pending = io.BytesIO()
    for piece in _pieces(files, folders):
        if not pending.tell() and len(piece) >= CHUNK // 2:
            yield piece
            continue
        pending.write(piece)
        if pending.tell() >= CHUNK // 2:
            yield pending.getvalue()
            pending = io.BytesIO()
    if pending.tell():
        yield pending.getvalue()
