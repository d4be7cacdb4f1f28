"""Layers in the cache."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from torchcrate.builder import cache, parallel, progress
from torchcrate.builder.image import tar
from torchcrate.builder.image.types import Layer

_FILE = "layer.tar"


def counted(chunks: Iterable[bytes], step: progress.Step) -> Iterator[bytes]:
    for chunk in chunks:
        step.advance(len(chunk))
        yield chunk


def write_hashed(chunks: Iterable[bytes], path: Path) -> None:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in chunks:
            parallel.stop_if_cancelled()
            digest.update(chunk)
            file.write(chunk)
    cache.remember_sha256(path, digest.hexdigest())


def layer_at(name: str, path: Path) -> Layer:
    return Layer(name, path, f"sha256:{cache.file_sha256(path)}", path.stat().st_size)


def cached_layer(name: str, inputs: object, files: Callable[[Path], Iterable[tar.Member]]) -> Layer:
    """The layer that `inputs` name. On a miss, `files` lists it; it is given a folder for scratch files."""

    def fill(folder: Path) -> None:
        listed = list(files(folder))
        size = sum(file.size for file in listed)
        cache.require_space(folder, size, f"the {name} layer")
        with progress.step(f"Writing the {name} layer", size, quiet=size < 200e6) as step:
            write_hashed(counted(tar.stream(listed), step), folder / _FILE)
        for scratch in set(folder.iterdir()) - {folder / _FILE}:
            scratch.unlink()

    key = cache.key_of(name, inputs, cache.file_sha256(Path(tar.__file__)))
    return layer_at(name, cache.entry("layers", key, fill) / _FILE)


def layer_of_files(name: str, sources: dict[str, Path], *extra: tar.Member) -> Layer:
    """`sources` maps paths in the image to files here; `extra` are small."""
    inputs = [
        {path: cache.file_sha256(source) for path, source in sources.items()},
        [(file.path, list(file.chunks())) for file in extra],
    ]
    return cached_layer(name, inputs, lambda _: [*(tar.from_disk(*item) for item in sources.items()), *extra])
