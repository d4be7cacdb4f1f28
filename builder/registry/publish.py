"""Putting a verified image in a repository, with its documents and its signature."""

from dataclasses import dataclass, replace
from typing import Any

from torchcrate.builder import progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.image.types import Content, Image
from torchcrate.builder.reference import Reference
from torchcrate.builder.registry import engine_push, forecast, oci, referrers, sbom, verification_report
from torchcrate.builder.registry.client import Repository
from torchcrate.builder.registry.failures import RegistryError
from torchcrate.builder.registry.head_start import HeadStart, content_tag
from torchcrate.builder.registry.oci import Manifest
from torchcrate.builder.registry.referrers import Attachment
from torchcrate.builder.registry.signing import Signer
from torchcrate.builder.registry.upload import Transfer


@dataclass(frozen=True)
class Pushed:
    reference: Reference  # by digest
    image: Image
    tags: tuple[str, ...] = ()
    transfer: Transfer | None = None  # None where the engine pushed
    signed: bool = False
    on_cluster: dict[str, Any] | None = None  # the check that it passed there


@dataclass(frozen=True)
class Staged:
    """An image that can be pulled by its digest, and that TAG does not name yet."""

    pushed: Pushed
    manifest: Manifest


def by_digest(image: Image, digest: str) -> Reference:
    return replace(image.reference, tag=None, digest=digest)


def direct_content(image: Image, push_with: str) -> Content | None:
    """The layers to upload, or None where the engine does the uploading."""
    return None if push_with == "engine" else image.content


def stage(
    image: Image,
    repository: Repository,
    signer: Signer | None = None,
    head_start: HeadStart | None = None,
    *,
    tagged: bool = True,
) -> Staged:
    """Upload and sign. `tagged` also writes the content's own tag, which the engine cannot push without."""
    if not image.smoke.passed:
        raise StepError(f"{image.reference} failed its smoke test: {image.smoke.reason}", "It is not pushed.")
    if content := direct_content(image, repository.registry.settings.push_with):
        upload = (head_start or HeadStart(repository)).upload(image.export, image.reference, content)
        manifest, transfer = upload.finish(tagged=tagged)
    else:
        manifest, transfer = engine_push.push(repository, image, _content_tag(image)), None
    forecast.settle(repository.name, image.id, image.content, manifest.digest)
    _attach_documents(image, repository, manifest)
    # Before any check in a cluster, which may admit only signed images.
    if signer:
        signer.sign(repository, manifest.digest)
    tags = (_content_tag(image),) if tagged or not content else ()
    return Staged(Pushed(by_digest(image, manifest.digest), image, tags, transfer, bool(signer)), manifest)


def record(staged: Staged, repository: Repository, on_cluster: dict[str, Any]) -> Staged:
    """Publish a further verification report, with a check that passed in a cluster."""
    _attach_documents(staged.pushed.image, repository, staged.manifest, on_cluster)
    return replace(staged, pushed=replace(staged.pushed, on_cluster=on_cluster))


def move_tag(staged: Staged, repository: Repository) -> Pushed:
    """The last step, so that whoever follows TAG never finds an image without its signature or its proof."""
    image = staged.pushed.image
    own_tag = _content_tag(image)
    tag = image.reference.tag or own_tag
    if own_tag not in staged.pushed.tags:
        repository.put_manifest(staged.manifest, own_tag)
    try:
        repository.put_manifest(staged.manifest, tag)
    except RegistryError as error:
        error.remedy += f" The image itself is pushed, as {image.reference.name}:{own_tag}."
        raise
    return replace(staged.pushed, tags=tuple(dict.fromkeys([tag, own_tag])))


def publish(
    image: Image, repository: Repository, signer: Signer | None = None, head_start: HeadStart | None = None
) -> Pushed:
    return move_tag(stage(image, repository, signer, head_start), repository)


def _content_tag(image: Image) -> str:
    return content_tag(image.export, oci.digest_of(image.content.config) if image.content else image.id)


def _attach_documents(
    image: Image, repository: Repository, manifest: Manifest, on_cluster: dict[str, Any] | None = None
) -> None:
    if not repository.registry.settings.referrers:
        return
    report = verification_report.report(image, manifest.digest, on_cluster)
    attachments = [
        Attachment(sbom.MEDIA_TYPE, "sbom.cdx.json", sbom.of(image, manifest.digest)),
        Attachment(
            verification_report.MEDIA_TYPE, "verification.json", report, verification_report.edition(report)
        ),
    ]
    names = " and ".join(item.file_name for item in attachments)
    with progress.step("Publishing the SBOM and the verification report"), referrers.optional(names):
        referrers.attach(repository, manifest, attachments)
