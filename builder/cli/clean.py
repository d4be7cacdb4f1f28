"""What torchcrate made, and how to free it. OUT_DIR and other programs' caches are the user's."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torchcrate.builder import cache
from torchcrate.builder.image import smoke
from torchcrate.builder.image.engine import containers, records
from torchcrate.builder.image.engine.docker_api import Engine, asking

# They describe the tagged images and the chosen base, so they go only with those.
_WITH_IMAGES = (records.KIND, smoke.KIND, "builds", "choices", "bases")


@dataclass(frozen=True)
class Item:
    kind: str
    name: str
    size: int
    remove: Callable[[], object]
    in_use: bool = False  # removed only on request


def survey(engine: Engine | None) -> list[Item]:
    return [*(_in_engine(engine) if engine else ()), *_in_cache()]


def _in_cache() -> Iterator[Item]:
    for tag in sorted(cache.root().glob(f"*/{cache.TAG}")):
        folder = tag.parent
        # Another run may hold a lock, and locks are empty.
        if folder.name != "locks" and tag.read_text(errors="replace") == cache.TAG_TEXT:
            yield Item(
                "cache",
                str(folder),
                _size(folder),
                partial(shutil.rmtree, folder),
                folder.name in _WITH_IMAGES,
            )


def _size(folder: Path) -> int:
    return sum(file.lstat().st_size for file in folder.rglob("*") if file.is_file())


def _in_engine(engine: Engine) -> Iterator[Item]:
    def remove(image: str) -> None:
        if engine.find(image):
            with asking(f"remove {image}"):
                engine.client.api.remove_image(image)

    for container in containers.abandoned(engine):
        yield Item("container", container[:12], 0, partial(containers.remove, engine, container))
    held = [(image, tags) for image_id, tags in records.made().items() if (image := engine.find(image_id))]
    # Children first: an engine keeps an image that another was built on.
    for image, given in sorted(held, key=lambda pair: -len(pair[0]["RootFS"]["Layers"])):
        if not image["RepoTags"]:
            yield Item("image", image["Id"][7:19], image["Size"], partial(remove, image["Id"]))
        for tag in given:
            if (tagged := engine.find(tag)) and tagged["Id"] == image["Id"]:
                yield Item("image", tag, image["Size"], partial(remove, tag), in_use=True)
