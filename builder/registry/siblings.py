"""Finding layers that the registry already holds, in this repository or beside it.

Layers are matched by the hash of their uncompressed tar, which every image's configuration lists. So finding
one takes no compressing, and does not depend on two processors producing the same gzip stream.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from torchcrate.builder import cache, progress
from torchcrate.builder.image.metadata import MODEL_LABEL
from torchcrate.builder.reference import TAG, Reference
from torchcrate.builder.registry import blobs, oci
from torchcrate.builder.registry.client import Repository
from torchcrate.builder.registry.failures import RegistryError
from torchcrate.builder.registry.oci import Blob

# Where there is no catalog, each tag of this repository is the name of a repository beside it.
INDEX = "torchcrate-index"
_INDEX_ENTRY = oci.artifact_manifest("application/vnd.torchcrate.index.v1")

# The search must cost far less than the upload that it may save.
_MOST_IMAGES = 100
_MOST_IMAGES_PER_REPOSITORY = 8


@dataclass(frozen=True)
class Copy:
    """A compressed layer, and the repository that was seen to hold it."""

    path: str
    blob: Blob


def remembered(host: str, diff_id: str) -> Copy | None:
    known = cache.recall("pushed-layers", cache.key_of(host, diff_id))
    return Copy(known[0], Blob(known[1], known[2])) if known else None


def remember(repository: Repository, diff_id: str, blob: Blob) -> None:
    key = cache.key_of(repository.registry.host, diff_id)
    cache.remember("pushed-layers", key, [repository.path, blob.digest, blob.size])


def layers_of(repository: Repository, tag: str) -> dict[str, Copy] | None:
    """An image's gzip layers by diff ID; None unless torchcrate built it."""
    with suppress(RegistryError, *oci.MALFORMED):
        if manifest := repository.manifest(tag):
            config = repository.json_blob(manifest.document["config"])
            if MODEL_LABEL in config["config"]["Labels"]:
                pairs = zip(config["rootfs"]["diff_ids"], manifest.document["layers"], strict=True)
                return {
                    diff_id: Copy(repository.path, Blob.from_descriptor(layer))
                    for diff_id, layer in pairs
                    if layer["mediaType"] in oci.GZIP_LAYER_TYPES
                }
    return None


def search(repository: Repository, wanted: Collection[str]) -> Iterator[dict[str, Copy]]:
    """The layers of one image after another, for as long as `wanted`, which may shrink, has any diff ID."""
    images = islice(_images(repository), _MOST_IMAGES)
    while wanted and (layers := next(images, None)) is not None:
        yield layers


def _images(repository: Repository) -> Iterator[dict[str, Copy]]:
    for path in _repositories(repository):
        sibling = repository.sibling(path)
        with suppress(RegistryError):
            tags = _varied(sibling.tags())[:_MOST_IMAGES_PER_REPOSITORY]
            ours = False
            for number, tag in enumerate(tags):
                layers = layers_of(sibling, tag)
                yield layers or {}
                ours |= layers is not None
                if number > 0 and not ours:
                    break


def _varied(tags: Sequence[str]) -> list[str]:
    """One tag of each variant before a second of any, since variants differ in their runtime."""
    variants: dict[str, list[str]] = defaultdict(list)
    for tag in sorted(tags):
        if re.fullmatch(TAG, tag) and not tag.startswith("sha256-"):
            variants[re.sub(r"\d+$|-[0-9a-f]{12}$|-[\dx]+\b", "", tag)].append(tag)
    ranked = ((rank, tag) for group in variants.values() for rank, tag in enumerate(group))
    return [tag for _, tag in sorted(ranked)]


def _repositories(repository: Repository) -> Iterator[str]:
    yield repository.path
    yield from (Reference.parse(name).repository for name in repository.registry.settings.mount_from)
    prefix = _prefix(repository)
    listed = _catalog(repository) or []
    with suppress(RegistryError):
        listed = [prefix + tag for tag in repository.sibling(prefix + INDEX).tags()] + listed
    # Only under the same REGISTRY: another team's images are not ours to trust.
    beside = re.compile(re.escape(prefix) + r"[a-z0-9][a-z0-9._-]*")
    others = (path for path in dict.fromkeys(listed) if path not in (repository.path, prefix + INDEX))
    yield from filter(beside.fullmatch, others)


def _prefix(repository: Repository) -> str:
    return "".join(repository.path.rpartition("/")[:2])


def _catalog(repository: Repository) -> list[str] | None:
    url = repository.registry.transport.url.join("/v2/_catalog")
    if prefix := _prefix(repository):
        url = url.copy_merge_params({"last": prefix.rstrip("/")})
    with suppress(RegistryError):
        if listed := repository.sibling(repository.path).listing(url, "repositories", "registry:catalog:*"):
            return [str(path) for path in listed]
    return None


def announce(repository: Repository) -> None:
    """Let other machines find this repository, if the catalog does not show it."""
    if not repository.registry.settings.sibling_index or repository.path in (_catalog(repository) or []):
        return
    prefix = _prefix(repository)
    index = repository.sibling(prefix + INDEX, writing=True)
    try:
        blobs.put_bytes(index, oci.EMPTY, "an index entry")
        if index.put_manifest(_INDEX_ENTRY, repository.path.removeprefix(prefix)):
            progress.note("Listed in %s, so that other machines can reuse its layers.", index.name)
    except RegistryError as error:
        progress.log.debug("%s", error.problem)
        progress.note(
            "%s cannot be written. To reuse these layers for another model on another machine, "
            "create it, or set MOUNT_FROM=%s there.",
            index.name,
            repository.name,
        )
