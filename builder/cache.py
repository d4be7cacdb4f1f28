"""The cache: folders named by what went into them, which appear whole or not at all."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout

from torchcrate.builder import progress
from torchcrate.builder.errors import StepError

TAG = "CACHEDIR.TAG"
TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# Made by torchcrate.\n"
_SEAL = ".seal.json"
_CLOCK_TICK_NS = 50_000_000


def root() -> Path:
    chosen = os.environ.get("TORCHCRATE_CACHE", "").strip()
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("torchcrate")


def folder(kind: str) -> Path:
    path = root() / kind
    if not (path / TAG).exists():
        path.mkdir(parents=True, exist_ok=True)
        # A folder that was here before holds someone else's files, and `clean` must leave it.
        if not any(path.iterdir()):
            (path / TAG).write_text(TAG_TEXT)
    return path


def key_of(*parts: object) -> str:
    """A name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def recall(kind: str, key: str) -> Any:
    """The JSON value that `remember` stored, or None if it is missing or damaged."""
    try:
        stored = json.loads((root() / kind / f"{key}.json").read_bytes())
        return stored["value"] if stored["check"] == key_of(stored["value"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def remember(kind: str, key: str, value: object) -> None:
    write_atomically(folder(kind) / f"{key}.json", json.dumps({"value": value, "check": key_of(value)}))


def _stat_key(path: Path) -> str:
    # Unlike mtime, ctime cannot be put back after an edit.
    stat = path.stat()
    return key_of(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def file_sha256(path: Path) -> str:
    """A file's hash; a large file is read again only after it was touched."""
    stat = path.stat()
    key = _stat_key(path) if stat.st_size > 1 << 20 else None
    if key and (known := recall("digests", key)):
        return str(known)
    # Within one tick of the file system's clock, a further edit would leave the times as they are.
    settled = time.time_ns() - stat.st_ctime_ns > _CLOCK_TICK_NS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if key and settled:
        remember("digests", key, digest)
    return digest


def remember_sha256(path: Path, digest: str) -> None:
    """Spare `file_sha256` a read of a file that was hashed as it was written."""
    remember("digests", _stat_key(path), digest)


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Exclude other threads and processes. The system frees the lock when its holder is killed."""
    lock = FileLock(folder("locks") / f"{name}.lock")
    try:
        held = lock.acquire(timeout=2)
    except Timeout:
        with progress.step("Waiting for another torchcrate run"):
            held = lock.acquire()
    with held:
        yield


def _contents(path: Path) -> dict[str, str]:
    files = (file for file in sorted(path.rglob("*")) if file.is_file() and file.name != _SEAL)
    return {file.relative_to(path).as_posix(): file_sha256(file) for file in files}


def _intact(path: Path) -> bool:
    try:
        return bool(json.loads((path / _SEAL).read_bytes()) == _contents(path))
    except (OSError, ValueError):
        return False


def entry(kind: str, key: str, fill: Callable[[Path], None], *, refresh: bool = False) -> Path:
    """The folder for `key`. If it is missing or damaged, or on `refresh`, `fill` writes it anew first."""
    path = folder(kind) / key
    with locked(f"{kind}-{key}"):
        if _intact(path):
            if not refresh:
                return path
        elif path.exists():
            progress.warn("The cache entry %s is damaged; making it again.", path)
        partial = path.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            fill(partial)
            (partial / _SEAL).write_text(json.dumps(_contents(partial)))
            shutil.rmtree(path, ignore_errors=True)
            partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return path


def require_space(
    path: Path,
    needed: int,
    purpose: str,
    otherwise: str = "or set TORCHCRATE_CACHE to a folder on a larger disk",
) -> None:
    """Fail before a large write rather than in the middle of it."""
    free = shutil.disk_usage(path).free
    if free < needed:
        raise StepError(
            f"Not enough disk for {purpose}: it needs {progress.human_size(needed)} in {path}, "
            f"and {progress.human_size(free)} is free.",
            f"Free some space (`torchcrate clean --dry-run` shows what torchcrate holds), {otherwise}.",
        )
