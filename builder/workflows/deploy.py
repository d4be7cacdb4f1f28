"""From settings to pods, which run a named image or the one that the settings build."""

from dataclasses import asdict, replace
from typing import Any

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError, TorchcrateError
from torchcrate.builder.image.metadata import ModelFacts
from torchcrate.builder.kubernetes import manifests, release
from torchcrate.builder.kubernetes.kubectl import Cluster
from torchcrate.builder.kubernetes.names import check_for_kserve, object_name
from torchcrate.builder.kubernetes.workload import Object, Workload, check_gpus, warn_of_surprises
from torchcrate.builder.reference import Reference
from torchcrate.builder.registry import inspection
from torchcrate.builder.settings import Settings
from torchcrate.builder.sources.naming import model_name
from torchcrate.builder.workflows import push, report
from torchcrate.builder.workflows.export import verified_export


def manifests_of(settings: Settings) -> tuple[list[Object], dict[str, Any]]:
    """The objects, and the details for --json. Nothing is pushed."""
    workload, details = resolve(settings, may_push=False)
    return manifests.objects(workload), details


def choose_cluster(settings: Settings) -> Cluster:
    check(settings)
    return Cluster.choose(settings.deploy.kube_context, settings.deploy.namespace)


def deploy(settings: Settings, cluster: Cluster) -> dict[str, Any]:
    """Push if needed, roll out, and give the details for --json."""
    if settings.model.model:
        release.check(cluster, name_of(settings), settings.deploy)
    workload, details = resolve(settings, may_push=True)
    return details | asdict(cluster) | {"ready": release.deploy(cluster, workload)}


def undeploy(settings: Settings) -> tuple[Cluster, str, list[str]]:
    """The cluster, the objects' name, and those that were removed."""
    name = name_of(settings)
    cluster = Cluster.choose(settings.deploy.kube_context, settings.deploy.namespace)
    return cluster, name, release.undeploy(cluster, name)


def check(settings: Settings) -> None:
    """Refuse what cannot work, before anything slow."""
    if settings.model.model:
        check_gpus(settings.model.device, settings.deploy.gpus)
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
        return object_name(_from_labels(Reference.parse(settings.deploy.image), settings).name)
    raise InputError("None of MODEL, NAME and IMAGE is set.", "Give the one that you deployed with.")


def resolve(settings: Settings, *, may_push: bool) -> tuple[Workload, dict[str, Any]]:
    check(settings)
    if settings.deploy.image:
        image = Reference.parse(settings.deploy.image)
        if settings.model.model:
            facts = ModelFacts.of(verified_export(settings).folder)
        else:
            image = _pinned(image, settings)
            facts = _from_labels(image, settings)
        details = {"artifact": facts.file, "method": facts.method, "image": settings.deploy.image}
    else:
        pushed = push.push_image(settings) if may_push else push.planned(settings)
        if not may_push:
            command = report.next_command("push", settings)
            progress.note("Nothing was pushed. The cluster can pull this digest after: %s", command)
        image, facts = pushed.reference, ModelFacts.of(pushed.image.export.folder)
        details = report.details(settings, pushed.image.export, pushed.image)
    name = name_of(settings) if settings.model.model or settings.model.name else object_name(facts.name)
    weights_known = not (settings.deploy.image and settings.model.model)
    workload = Workload(name, image, facts, settings.deploy, weights_known)
    warn_of_surprises(workload)
    return workload, details | {"reference": str(image), "name": name}


def _from_labels(image: Reference, settings: Settings) -> ModelFacts:
    return ModelFacts.from_labels(inspection.labels_of(image, settings.push), str(image))


def _pinned(image: Reference, settings: Settings) -> Reference:
    """By digest where its registry knows it. An image that was loaded into the nodes has only its tag."""
    if image.digest or "/" not in image.name:
        return image
    try:
        return replace(image, tag=None, digest=inspection.digest_of(image, settings.push))
    except TorchcrateError as error:
        progress.warn("Cannot look up the digest of %s: %s", image, error.problem)
        return image
