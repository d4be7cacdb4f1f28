"""What a local or remote image holds and how it was verified, read without its layers."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torchcrate.builder.errors import InputError
from torchcrate.builder.image import smoke
from torchcrate.builder.image.engine import docker_api
from torchcrate.builder.image.types import SmokeResult
from torchcrate.builder.reference import Reference
from torchcrate.builder.registry import client, referrers, sbom, verification_report
from torchcrate.builder.registry.client import Repository
from torchcrate.builder.registry.failures import RegistryError
from torchcrate.builder.registry.oci import Blob, Manifest
from torchcrate.builder.settings.push import PushSettings

_SIGSTORE_BUNDLE = "application/vnd.dev.sigstore.bundle"


@dataclass(frozen=True)
class Inspection:
    """A remote image's `size` is compressed. Only a remote image has `digest` and the fields after it."""

    image: str
    location: str  # "local" or "remote"
    id: str
    platform: str
    size: int
    layers: int
    labels: dict[str, str]
    smoke: SmokeResult | None = None
    digest: str | None = None
    verification: dict[str, Any] | None = None
    sbom: dict[str, Any] | None = None
    signed: bool | None = None  # it carries a signature, which was not checked against a key
    referrers: list[dict[str, Any]] = field(default_factory=list)


def inspect(reference: Reference, settings: PushSettings, *, remote: bool = False) -> Inspection:
    if not remote and (found := _local(reference)):
        return replace(found, smoke=smoke.recorded(found.id))
    with client.connect(_remote_name(reference), settings) as repository:
        return _with_documents(repository, _remote(repository, reference))


def labels_of(reference: Reference, settings: PushSettings) -> dict[str, str]:
    """From the local image of that name, or else from the registry."""
    if found := _local(reference):
        return found.labels
    with client.connect(_remote_name(reference), settings) as repository:
        return _remote(repository, reference).labels


def digest_of(reference: Reference, settings: PushSettings) -> str:
    """What the name stands for in the registry now."""
    with client.connect(_remote_name(reference), settings) as repository:
        return _manifest(repository, reference).digest


def _local(reference: Reference) -> Inspection | None:
    try:
        found = docker_api.connect().find(str(reference))
    except docker_api.EngineUnreachable:
        # A registry's image needs no engine.
        if "/" in reference.name:
            return None
        raise
    if not found:
        return None
    return Inspection(
        image=str(reference),
        location="local",
        id=found["Id"],
        platform=docker_api.platform_of(found),
        size=found["Size"],
        layers=len(found["RootFS"].get("Layers") or []),
        labels=docker_api.labels_of(found),
    )


def _remote_name(reference: Reference) -> Reference:
    # A bare name would be one of Docker's official images, and torchcrate builds none of those.
    if "/" not in reference.name:
        raise InputError(
            f"There is no local image {reference}, and the name has no registry.",
            "Give the name that `torchcrate image` printed, with its tag, or REGISTRY/<model>:<TAG>.",
        )
    return reference


def _manifest(repository: Repository, reference: Reference) -> Manifest:
    wanted = reference.digest or reference.tag or "latest"
    try:
        if manifest := repository.manifest(wanted):
            return manifest
    except RegistryError as error:
        # Artifactory's 403 may only mean that there is no such tag, which the list of tags shows.
        known = repository.tags() if error.status == 403 and not reference.digest else []
        if not known or wanted in known:
            raise
    tags = sorted((tag for tag in repository.tags() if not tag.startswith("sha256-")), key=len)
    raise InputError(
        f"{repository.registry.host} has no image {reference}.",
        f"Its tags include {', '.join(tags[:8])}." if tags else "Check the name, or push the image first.",
    )


def _remote(repository: Repository, reference: Reference) -> Inspection:
    named = _manifest(repository, reference)
    with repository.expecting("a manifest"):
        document = named.document
        if "manifests" in document:
            # An engine's index also lists attestations, under the platform "unknown".
            images = [item for item in document["manifests"] if item["platform"]["os"] != "unknown"]
            chosen = replace(reference, digest=Blob.from_descriptor(images[0]).digest)
            document = _manifest(repository, chosen).document
        config = repository.json_blob(document["config"])
        return Inspection(
            image=str(reference),
            location="remote",
            id=document["config"]["digest"],
            platform=f"{config['os']}/{config['architecture']}",
            size=sum(layer["size"] for layer in document["layers"]),
            layers=len(document["layers"]),
            labels={str(k): str(v) for k, v in ((config.get("config") or {}).get("Labels") or {}).items()},
            digest=named.digest,
        )


def _with_documents(repository: Repository, found: Inspection) -> Inspection:
    assert found.digest
    listed = referrers.listed(repository, found.digest)

    def documents(media_type: str) -> list[dict[str, Any]]:
        read = (referrers.read(repository, item) for item in listed if item.get("artifactType") == media_type)
        return [document for document in read if document]

    with repository.expecting("a verification report"):
        reports = [
            item for item in documents(verification_report.MEDIA_TYPE) if item["image"] == found.digest
        ]
        report = verification_report.strongest(reports)
        verdict = SmokeResult.from_json(report["smoke"]) if report else None
    return replace(
        found,
        smoke=verdict,
        verification=report,
        sbom=next(iter(documents(sbom.MEDIA_TYPE)), None),
        signed=_is_signed(repository, found.digest, listed),
        referrers=listed,
    )


def _is_signed(repository: Repository, digest: str, listed: list[dict[str, Any]]) -> bool:
    for item in listed:
        artifact_type = str(item.get("artifactType"))
        # In a fallback index, cosign gives its bundle the type of its empty configuration.
        if "empty" in artifact_type:
            with suppress(KeyError, ValueError, TypeError):
                manifest = repository.optional_manifest(Blob.from_descriptor(item).digest)
                artifact_type = str(manifest.document["artifactType"]) if manifest else ""
        if artifact_type.startswith(_SIGSTORE_BUNDLE):
            return True
    return repository.optional_manifest(f"{digest.replace(':', '-')}.sig") is not None
