"""What `smoke`, `push` and `deploy` do alike in a cluster: look at its nodes, and run the check there."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError, TorchcrateError
from torchcrate.builder.image.metadata import GRPC_LABEL, ModelFacts
from torchcrate.builder.kubernetes import cluster_check, nodes, patch_file
from torchcrate.builder.kubernetes.kubectl import Cluster
from torchcrate.builder.kubernetes.names import object_name
from torchcrate.builder.kubernetes.workload import Workload, check_gpus
from torchcrate.builder.reference import Reference
from torchcrate.builder.registry import inspection
from torchcrate.builder.settings import Settings
from torchcrate.builder.settings.push import PushSettings
from torchcrate.builder.sources.naming import model_name


def cluster_of(settings: Settings) -> Cluster:
    return Cluster.choose(settings.deploy.kube_context, settings.deploy.namespace)


def check_pod_settings(settings: Settings) -> None:
    """With a MODEL, these can be checked before there is an image."""
    if settings.model.model:
        check_gpus(settings.model.device, settings.deploy.gpus)
        if settings.deploy.kube_patch:
            patch_file.read(object_name(model_name(settings.model)), settings.deploy)


def prepare(settings: Settings) -> Cluster:
    """Choose the cluster, and refuse what would stop the check, before anything slow."""
    check_pod_settings(settings)
    cluster = cluster_of(settings)
    cluster_check.check_access(cluster)
    return cluster


def workload_of(
    settings: Settings, image: Reference, facts: ModelFacts, weights_known: bool = True
) -> Workload:
    name = model_name(settings.model) if settings.model.model or settings.model.name else facts.name
    return Workload(object_name(name), image, facts, settings.deploy, weights_known)


def require_grpc(labels: Mapping[str, str], image: Reference) -> None:
    """An image of 0.1.0 would ignore the port, and its pods would still turn ready."""
    if GRPC_LABEL not in labels:
        raise InputError(
            f"GRPC is set, and {image} has no gRPC: torchcrate 0.1.0 built it, or wrote its lock file.",
            "Build it again, after `torchcrate lock --refresh` if you have a lock file; or leave GRPC out.",
        )


def refuse_unfit(
    cluster: Cluster, workload: Workload, settings: PushSettings, labels: Mapping[str, str] | None = None
) -> None:
    """Refuse an image that the nodes' GPUs cannot run. Its `labels` are looked up only if they are needed."""
    if not (found := nodes.with_gpu_labels(cluster, workload)):
        return
    try:
        labels = labels or inspection.find_labels(workload.image, settings)
    except TorchcrateError as error:
        progress.warn("Cannot compare %s with the nodes' GPUs: %s", workload.image, error.problem)
        return
    nodes.refuse_unfit(found, workload.facts, labels)


def prove(cluster: Cluster, workload: Workload) -> dict[str, Any]:
    """Run the check, and give the report's `on_cluster`."""
    passed = cluster_check.run(cluster, workload)
    for warning in passed.warnings:
        progress.warn("The server on %s said: %s", passed.node, warning)
    if workload.facts.device == "gpu" and not passed.gpu_exercised:
        progress.warn("With GPUS=0 no GPU was exercised, so this check says nothing of the image on a GPU.")
    return asdict(passed)
