"""From settings to pods, which run a named image or the one that the settings build."""

from dataclasses import asdict, replace
from typing import Any

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError, TorchcrateError
from torchcrate.builder.image.metadata import ModelFacts
from torchcrate.builder.kubernetes import release
from torchcrate.builder.kubernetes.kubectl import Cluster
from torchcrate.builder.kubernetes.names import check_for_kserve, object_name
from torchcrate.builder.kubernetes.workload import Workload, warn_of_surprises
from torchcrate.builder.reference import Reference
from torchcrate.builder.registry import inspection
from torchcrate.builder.settings import Settings
from torchcrate.builder.settings.push import PushSettings
from torchcrate.builder.settings.resolve import fields_of
from torchcrate.builder.sources.naming import model_name
from torchcrate.builder.workflows import on_cluster, push, report
from torchcrate.builder.workflows.export import verified_export


def choose_cluster(settings: Settings) -> Cluster:
    check(settings)
    return on_cluster.prepare(settings) if settings.check.on_cluster else on_cluster.cluster_of(settings)


def deploy(settings: Settings, cluster: Cluster) -> dict[str, Any]:
    """Push if needed, check, roll out, and give the details for --json."""
    if settings.model.model:
        release.check(cluster, name_of(settings), settings.deploy)
    workload, details = resolve(settings, cluster)
    # A push has made both checks already, before it moved TAG.
    if settings.deploy.image:
        on_cluster.refuse_unfit(cluster, workload, settings.push)
        if settings.check.on_cluster:
            release.check(cluster, workload.name, settings.deploy)
            details["on_cluster"] = on_cluster.prove(cluster, workload)
    return details | asdict(cluster) | {"ready": release.deploy(cluster, workload)}


def undeploy(settings: Settings) -> tuple[Cluster, str, list[str]]:
    """The cluster, the objects' name, and those that were removed."""
    name = name_of(settings)
    cluster = on_cluster.cluster_of(settings)
    return cluster, name, release.undeploy(cluster, name)


def check(settings: Settings) -> None:
    """Refuse what cannot work, before anything slow."""
    on_cluster.check_pod_settings(settings)
    if settings.deploy.kserve and (settings.model.model or settings.model.name):
        check_for_kserve(name_of(settings), settings.deploy.namespace)
    if settings.deploy.image:
        return
    if not settings.model.model:
        raise InputError(
            "Neither MODEL nor IMAGE is set.",
            "Give MODEL and REGISTRY, such as MODEL=resnet50 REGISTRY=ghcr.io/team, or give --image.",
        )
    if not settings.image.registry:
        raise InputError(
            "REGISTRY is not set, and a cluster pulls its images from a registry.",
            "Set it, such as REGISTRY=ghcr.io/team, or name an existing image with --image.",
        )


def name_of(settings: Settings) -> str:
    """The objects' name. Nothing is built for it."""
    if settings.model.model or settings.model.name:
        return object_name(model_name(settings.model))
    if settings.deploy.image:
        return object_name(_facts_of(Reference.parse(settings.deploy.image), settings.push).name)
    raise InputError("None of MODEL, NAME and IMAGE is set.", "Give the one that you deployed with.")


def resolve(settings: Settings, cluster: Cluster | None = None) -> tuple[Workload, dict[str, Any]]:
    """What is to run, and the details for --json. Without a `cluster` to run it in, nothing is pushed."""
    check(settings)
    details: dict[str, Any]
    if settings.deploy.image:
        image = Reference.parse(settings.deploy.image)
        # A tag could move between the check and the rollout.
        if settings.check.on_cluster or not settings.model.model:
            image = _pinned(image, settings.push)
        if settings.model.model:
            facts = ModelFacts.of(verified_export(settings).folder)
        else:
            facts = _facts_of(image, settings.push)
        if settings.deploy.grpc:
            on_cluster.require_grpc(inspection.find_labels(image, settings.push), image)
        details = {"artifact": facts.file, "method": facts.method, "image": settings.deploy.image}
    else:
        pushed = push.push_image(settings, cluster=cluster) if cluster else push.planned(settings)
        if not cluster:
            if settings.deploy.grpc:
                on_cluster.require_grpc(pushed.image.labels, pushed.reference)
            typed = (
                item for item in settings.typed if item.partition("=")[0].lower() not in fields_of("deploy")
            )
            command = report.next_command("push", replace(settings, typed=tuple(typed)))
            progress.note("Nothing was pushed. The cluster can pull this digest after: %s", command)
        image, facts = pushed.reference, ModelFacts.of(pushed.image.export.folder)
        details = push.details(settings, pushed)
    weights_known = not (settings.deploy.image and settings.model.model)
    workload = on_cluster.workload_of(settings, image, facts, weights_known)
    warn_of_surprises(workload)
    return workload, details | {"reference": str(image), "name": workload.name}


def _facts_of(image: Reference, settings: PushSettings) -> ModelFacts:
    return ModelFacts.from_labels(inspection.find_labels(image, settings), str(image))


def _pinned(image: Reference, settings: PushSettings) -> Reference:
    """By digest where its registry knows it. An image that was loaded into the nodes has only its tag."""
    if image.digest or "/" not in image.name:
        return image
    try:
        return replace(image, tag=None, digest=inspection.find_digest(image, settings))
    except TorchcrateError as error:
        progress.warn("Cannot look up the digest of %s: %s", image, error.problem)
        return image
