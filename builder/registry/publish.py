"""Putting a verified image in a repository, with its documents and its signature."""

from dataclasses import dataclass, replace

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


def by_digest(image: Image, digest: str) -> Reference:
    return replace(image.reference, tag=None, digest=digest)


def direct_content(image: Image, push_with: str) -> Content | None:
    """The layers to upload, or None where the engine does the uploading."""
    return None if push_with == "engine" else image.content


def publish(
    image: Image, repository: Repository, signer: Signer | None = None, head_start: HeadStart | None = None
) -> Pushed:
    if not image.smoke.passed:
        raise StepError(f"{image.reference} failed its smoke test: {image.smoke.reason}", "It is not pushed.")
    settings = repository.registry.settings
    lasting_tag = content_tag(
        image.export, oci.digest_of(image.content.config) if image.content else image.id
    )
    tag = image.reference.tag or lasting_tag
    if content := direct_content(image, settings.push_with):
        upload = (head_start or HeadStart(repository)).upload(image.export, image.reference, content)
        manifest, transfer = upload.finish()
    else:
        manifest, transfer = engine_push.push(repository, image, lasting_tag), None
    forecast.settle(repository.name, image.id, image.content, manifest.digest)
    if settings.referrers:
        _attach_documents(image, repository, manifest)
    if signer:
        signer.sign(repository, manifest.digest)
    # Last, so that whoever follows TAG never finds an image without its signature.
    try:
        repository.put_manifest(manifest, tag)
    except RegistryError as error:
        error.remedy += f" The image itself is pushed, as {image.reference.name}:{lasting_tag}."
        raise
    tags = tuple(dict.fromkeys([tag, lasting_tag]))
    return Pushed(by_digest(image, manifest.digest), image, tags, transfer, signer is not None)


def _attach_documents(image: Image, repository: Repository, manifest: Manifest) -> None:
    report = verification_report.report(image, manifest.digest)
    attachments = [
        Attachment(sbom.MEDIA_TYPE, "sbom.cdx.json", sbom.of(image, manifest.digest)),
        Attachment(
            verification_report.MEDIA_TYPE, "verification.json", report, verification_report.edition(report)
        ),
    ]
    names = " and ".join(item.file_name for item in attachments)
    with progress.step("Publishing the SBOM and the verification report"), referrers.optional(names):
        referrers.attach(repository, manifest, attachments)
