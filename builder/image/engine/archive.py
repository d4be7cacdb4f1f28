"""The archive format of `docker save` and `docker load`."""

import gzip
import hashlib
import json
import tarfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from torchcrate.builder import cache, progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.image import tar
from torchcrate.builder.image.engine.docker_api import Engine
from torchcrate.builder.image.layers import layer_at, write_hashed
from torchcrate.builder.image.types import Content


class UnreadableArchive(StepError):
    pass


def docker_archive(content: Content, tags: Sequence[str] = (), skip: int = 0) -> Iterator[bytes]:
    """Stream `content`. The first `skip` layers are named but left out."""
    config = f"{hashlib.sha256(content.config).hexdigest()}.json"
    names = [f"{layer.diff_id.removeprefix('sha256:')}.tar" for layer in content.layers]
    manifest = [{"Config": config, "RepoTags": list(tags), "Layers": names}]
    return tar.stream(
        [
            tar.from_bytes("manifest.json", json.dumps(manifest).encode()),
            tar.from_bytes(config, content.config),
            *(tar.from_disk(names[i], content.layers[i].path) for i in range(skip, len(names))),
        ]
    )


def saved(engine: Engine, image_id: str, what: str = "the base") -> Content:
    """An image of the engine's, copied into the cache."""

    def fill(folder: Path) -> None:
        cache.require_space(folder, 2 * engine.get(image_id)["Size"], f"a copy of {what}")
        archive = folder / "saved.tar"
        with progress.step(f"Reading {what}'s layers"):
            with archive.open("wb") as file:
                file.writelines(engine.save(image_id))
            try:
                _unpack(archive, folder)
            except (tarfile.TarError, KeyError, ValueError, EOFError) as error:
                raise UnreadableArchive(f"its archive of {what} cannot be read ({error})") from error
        archive.unlink()

    folder = cache.entry("layers", cache.key_of("saved", image_id, engine.target), fill)
    config = (folder / "config.json").read_bytes()
    count = len(json.loads(config)["rootfs"]["diff_ids"])
    return Content(config, tuple(layer_at("base", folder / f"{number}.tar") for number in range(count)))


def _unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as opened:

        def member(name: str) -> tarfile.ExFileObject:
            if not isinstance(file := opened.extractfile(name), tarfile.ExFileObject):
                raise KeyError(name)
            return file

        [manifest] = json.load(member("manifest.json"))
        config = member(manifest["Config"]).read()
        (folder / "config.json").write_bytes(config)
        diff_ids = json.loads(config)["rootfs"]["diff_ids"]
        for number, (name, diff_id) in enumerate(zip(manifest["Layers"], diff_ids, strict=True)):
            # The containerd store saves layers compressed, as it pulled them.
            stored = member(name)
            source = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == b"\x1f\x8b" else stored
            write_hashed(iter(partial(source.read, tar.CHUNK), b""), path := folder / f"{number}.tar")
            if layer_at("base", path).diff_id != diff_id:
                raise ValueError(f"layer {number} is neither a plain nor a gzipped tar")
