"""`clean`: frees what torchcrate made. OUT_DIR and other programs' caches are the user's."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from torchcrate.builder import cache
from torchcrate.builder.cli import console
from torchcrate.builder.cli.options import command
from torchcrate.builder.errors import StepError
from torchcrate.builder.image import smoke
from torchcrate.builder.image.engine import containers, records
from torchcrate.builder.image.engine.docker_api import Engine, asking, connect_if_running
from torchcrate.builder.progress import human_size, warn

# They describe the tagged images and the chosen base, so they go only with those.
_WITH_IMAGES = (records.KIND, smoke.KIND, "builds", "choices", "bases")


@dataclass(frozen=True)
class Item:
    kind: str
    name: str
    size: int
    remove: Callable[[], object]
    in_use: bool = False  # removed only on request


@command()
@click.option("--dry-run", is_flag=True, help="Only show what would be freed.")
@click.option("--all", "everything", is_flag=True, help="Also remove tagged images and the base.")
def clean_command(dry_run: bool, everything: bool, as_json: bool) -> None:
    """Show and free the caches, untagged images and containers that torchcrate made."""
    if (engine := connect_if_running()) is None:
        warn("No engine answers, so only the cache is shown.")
    told, rows = [], [("KIND", "NAME", "SIZE", "ACTION")]
    for item in [*(_in_engine(engine) if engine else ()), *_in_cache()]:
        if item.in_use and not (everything and engine):
            action = "kept (--all removes it)"
        elif dry_run:
            action = "would be freed"
        else:
            try:
                item.remove()
                action = "freed"
            except StepError as error:
                action = f"kept ({error.problem})"
        told.append({"kind": item.kind, "name": item.name, "size": item.size, "action": action})
        rows.append((item.kind, item.name, human_size(item.size), action))
    console.result(console.table(rows), {"items": told}, as_json)
    if any(kind == "image" for kind, *_ in rows):
        console.say("Images share layers, so their sizes overlap.")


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
