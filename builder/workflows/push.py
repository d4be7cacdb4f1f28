"""From settings to an image in a registry, or in an archive."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torchcrate.builder import cache, ownership, progress
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.export import out_dir
from torchcrate.builder.export.types import Export, folder_name
from torchcrate.builder.image import save
from torchcrate.builder.image.metadata import ModelFacts
from torchcrate.builder.image.types import Image
from torchcrate.builder.kubernetes.kubectl import Cluster
from torchcrate.builder.kubernetes.workload import Workload
from torchcrate.builder.reference import Reference, parse_given, repository_name
from torchcrate.builder.registry import client, forecast
from torchcrate.builder.registry.client import Repository
from torchcrate.builder.registry.credentials import canonical_host
from torchcrate.builder.registry.head_start import HeadStart
from torchcrate.builder.registry.publish import (
    Pushed,
    by_digest,
    direct_content,
    move_tag,
    publish,
    record,
    stage,
)
from torchcrate.builder.registry.signing import Signer
from torchcrate.builder.settings import Settings
from torchcrate.builder.sources.naming import model_name
from torchcrate.builder.workflows import on_cluster, replace_guard, report
from torchcrate.builder.workflows.export import inputs_of
from torchcrate.builder.workflows.image import (
    BeforeLoad,
    check_image_settings,
    export_for_image,
    image_reference,
    make_image,
)


def push_image(
    settings: Settings, exported: Export | None = None, cluster: Cluster | None = None, *, tag: bool = True
) -> Pushed:
    """Build if needed, and push. Whatever can refuse the push is asked before the build.

    `cluster` is where the image is to run. `tag=False` ends after ON_CLUSTER's check.
    """
    target = _destination(settings, exported)
    check_image_settings(settings)
    signer = Signer.of(settings.push.cosign_key)
    if settings.check.on_cluster:
        cluster = cluster or on_cluster.prepare(settings)
    if target.host is None:
        progress.note(
            "REGISTRY=%s names no host, so it is an account on Docker Hub.", settings.image.registry
        )
    with client.connect(target, settings.push, writing=True) as repository:
        _check_access(repository)
        head_start = HeadStart(repository)
        image = image_to_ship(settings, exported, head_start.begin)
        if cluster:
            workload = on_cluster.workload_of(settings, image.reference, ModelFacts.of(image.export.folder))
            if settings.deploy.grpc:
                on_cluster.require_grpc(image.labels, image.reference)
            on_cluster.refuse_unfit(cluster, workload, settings.push, image.labels)
        if cluster and settings.check.on_cluster:
            staged = stage(image, repository, signer, head_start, tagged=False)
            proof = _prove(cluster, replace(workload, image=staged.pushed.reference), image)
            staged = record(staged, repository, proof)
            out_dir.publish(
                settings.output.out_dir, image.export, details(settings, staged.pushed), inputs_of(settings)
            )
            pushed = move_tag(staged, repository) if tag else staged.pushed
        else:
            pushed = publish(image, repository, signer, head_start)
    cache.remember("pushed-repositories", cache.key_of(repository.name), True)
    return pushed


def details(settings: Settings, pushed: Pushed) -> dict[str, Any]:
    found = report.details(settings, pushed.image.export, pushed.image) | {"reference": str(pushed.reference)}
    return found | ({"on_cluster": pushed.on_cluster} if pushed.on_cluster else {})


def _prove(cluster: Cluster, workload: Workload, image: Image) -> dict[str, Any]:
    try:
        return on_cluster.prove(cluster, workload)
    except StepError as failure:
        outcome = f"{image.reference} was not moved in the registry. The image is there as {workload.image}."
        raise StepError(failure.problem, f"{failure.remedy}\n{outcome}") from failure


def planned(settings: Settings) -> Pushed:
    """Build if needed, and give the reference that a push would, with no registry contacted."""
    name = client.full_name(_destination(settings))
    image = image_to_ship(settings)
    if not (digest := forecast.pushed_digest(name, image.id)):
        if not (content := direct_content(image, settings.push.push_with)):
            raise InputError(
                f"The engine pushes {image.reference}, so it has no digest until it is pushed.",
                "Run `torchcrate push`, then give the reference that it prints to "
                "`torchcrate manifests --image`.",
            )
        digest = forecast.digest(name, content)
    return Pushed(by_digest(image, digest), image)


def save_image(settings: Settings, archive: Path, is_folder: bool) -> tuple[Image, Path]:
    """Build if needed, and write the image to the file `archive`, or into that folder."""
    check_image_settings(settings)
    exported = export_for_image(settings)
    if is_folder:
        archive /= f"{folder_name(exported.folder.info)}.tar"
        ownership.refuse_inputs([archive], inputs_of(settings), "ARCHIVE")
        save.refuse_other_file(archive)
    save.write(image := image_to_ship(settings, exported), archive)
    return image, archive


def image_to_ship(
    settings: Settings, exported: Export | None = None, before_load: BeforeLoad | None = None
) -> Image:
    """The verified image, unless building it would replace one of other weights."""
    check_image_settings(settings)
    exported = exported or export_for_image(settings)
    if not settings.push.replace:
        replace_guard.refuse_other_model(image_reference(settings, exported), exported)
    return make_image(settings, exported, before_load)


def registry_of(settings: Settings) -> str:
    if not settings.image.registry:
        raise InputError(
            "REGISTRY is not set, so there is nowhere to push to.",
            "Give REGISTRY=host/team (or --registry), such as ghcr.io/team or localhost:5000. "
            "Without a registry, `torchcrate save` writes the image to a file.",
        )
    return settings.image.registry


def _destination(settings: Settings, exported: Export | None = None) -> Reference:
    registry = registry_of(settings)
    model = exported.folder.info.name if exported else model_name(settings.model)
    target = parse_given(f"{registry}/{repository_name(model)}")
    for source in map(Reference.parse, settings.push.mount_from):
        if source.host and canonical_host(source.host) != canonical_host(target.host):
            raise InputError(
                f"MOUNT_FROM={source} is in another registry than {target}.",
                "Layers are mounted only within one registry. Name a repository in it.",
            )
    return target


def _check_access(repository: Repository) -> None:
    """Only starting an upload proves the right to push. After a first push, a working login will do."""
    if cache.recall("pushed-repositories", cache.key_of(repository.name)):
        with client.missing_if_forbidden():
            repository.manifest("latest")
            return
    repository.cancel_upload(repository.retrying(repository.start_upload))
