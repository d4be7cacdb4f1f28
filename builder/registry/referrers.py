"""Documents attached to an image: through the referrers API, or else an index under `sha256-<hex>`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torchcrate.builder import progress
from torchcrate.builder.registry import blobs, oci
from torchcrate.builder.registry.client import Repository
from torchcrate.builder.registry.failures import RegistryError, TransientError
from torchcrate.builder.registry.oci import Blob, Manifest

Descriptor = dict[str, Any]

# Tells documents of one type apart. An image gets at most one of each type and edition.
EDITION = "dev.torchcrate.edition"

_ONLY_IMAGES = "If the registry takes nothing but images, set REFERRERS=0."


@dataclass(frozen=True)
class Attachment:
    artifact_type: str
    file_name: str
    document: dict[str, Any]
    edition: str = "1"


def _fallback_tag(digest: str) -> str:
    return digest.replace(":", "-")


def _from_api(repository: Repository, digest: str) -> list[Descriptor] | None:
    return repository.listing(repository.url(f"referrers/{digest}"), "manifests")


def _from_tag(repository: Repository, digest: str) -> list[Descriptor]:
    index = repository.optional_manifest(_fallback_tag(digest))
    with repository.expecting("an index of referrers"):
        return [dict(item) for item in index.document["manifests"] or []] if index else []


def listed(repository: Repository, digest: str) -> list[Descriptor]:
    return _from_api(repository, digest) or _from_tag(repository, digest)


def read(repository: Repository, descriptor: Descriptor) -> dict[str, Any] | None:
    """The attached document, or None if it has been deleted."""
    with repository.expecting("a referrer"):
        manifest = repository.optional_manifest(Blob.from_descriptor(descriptor).digest)
        return repository.json_blob(manifest.document["layers"][0]) if manifest else None


@contextmanager
def optional(what: str) -> Iterator[None]:
    """A refusal is only a warning, since the image works without its documents."""
    try:
        yield
    except TransientError as error:
        error.remedy += f" {_ONLY_IMAGES}"
        raise
    except RegistryError as error:
        progress.warn("The image is pushed without %s. %s %s", what, error.problem, _ONLY_IMAGES)


def attach(repository: Repository, subject: Manifest, attachments: Sequence[Attachment]) -> None:
    present = listed(repository, subject.digest)
    with repository.expecting("an index of referrers"):
        kinds = {(item.get("artifactType"), (item.get("annotations") or {}).get(EDITION)) for item in present}
    new = [item for item in attachments if (item.artifact_type, item.edition) not in kinds]
    if not new:
        return
    blobs.put_bytes(repository, oci.EMPTY, "an empty configuration")
    unindexed = []
    for attachment in new:
        with optional(attachment.file_name):
            if descriptor := _put(repository, subject, attachment):
                unindexed.append(descriptor)
    if not unindexed:
        return
    # A login that may not read would take the index for missing, and replace it.
    repository.manifest(subject.digest)
    # Read again: the index is shared with other tools, and a registry cannot update it atomically.
    others = [item for item in _from_tag(repository, subject.digest) if item not in unindexed]
    try:
        index = Manifest.of(oci.OCI_INDEX, manifests=others + unindexed)
        repository.put_manifest(index, _fallback_tag(subject.digest))
    except RegistryError as error:
        # An immutable tag keeps the documents of the first push.
        if not {item.artifact_type for item in new} <= {artifact_type for artifact_type, _ in kinds}:
            raise
        progress.warn("The registry keeps the earlier verification report. %s", error.problem)


def _put(repository: Repository, subject: Manifest, attachment: Attachment) -> Descriptor | None:
    """The entry for the fallback index, unless the registry lists referrers by itself."""
    blob = blobs.put_bytes(repository, oci.encode(attachment.document), attachment.file_name)
    title = {"org.opencontainers.image.title": attachment.file_name}
    annotations = {EDITION: attachment.edition}
    manifest = oci.artifact_manifest(
        attachment.artifact_type,
        {**blob.descriptor(attachment.artifact_type), "annotations": title},
        subject=subject.descriptor,
        annotations=annotations,
    )
    response = repository.put_manifest(manifest)
    # Without a response, the manifest is from an earlier try.
    if "OCI-Subject" in response.headers if response else _from_api(repository, subject.digest):
        return None
    return {**manifest.descriptor, "artifactType": attachment.artifact_type, "annotations": annotations}
