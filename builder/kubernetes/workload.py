"""What is to run, with every default decided."""

from dataclasses import dataclass
from typing import Any

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError
from torchcrate.builder.image.metadata import ModelFacts
from torchcrate.builder.kubernetes.names import check_for_kserve
from torchcrate.builder.reference import Reference
from torchcrate.builder.settings.deploy import GPU, DeploySettings

# Any Kubernetes object, or part of one, as JSON.
Object = dict[str, Any]
# Every kind that torchcrate makes by itself.
API_VERSIONS = {
    "Deployment": "apps/v1",
    "Service": "v1",
    "HorizontalPodAutoscaler": "autoscaling/v2",
    "PodDisruptionBudget": "policy/v1",
    "InferenceService": "serving.kserve.io/v1beta1",
}
_MEMORY_VARIABLES = ("BUFFER_MB", "DECODE_MEMORY_MB", "INSTANCES", "WORKERS")


@dataclass(frozen=True)
class Workload:
    name: str  # of every object
    image: Reference
    facts: ModelFacts
    settings: DeploySettings
    weights_known: bool = True  # False where `facts` come from an export that the image may not hold

    def __post_init__(self) -> None:
        check_gpus(self.facts.device, self.settings.gpus)
        if self.settings.kserve:
            check_for_kserve(self.name, self.settings.namespace)

    @property
    def gpus(self) -> int:
        return int(self.facts.device == "gpu") if self.settings.gpus is None else self.settings.gpus

    @property
    def max_surge(self) -> int | str:
        """With GPUs none by default: a pod that waits for a spare GPU would stall the rollout."""
        return int(not self.gpus) if self.settings.max_surge is None else self.settings.max_surge


def kinds_made(settings: DeploySettings) -> list[str]:
    kinds = ["InferenceService"] if settings.kserve else ["Deployment", "Service"]
    if settings.max_replicas and not settings.kserve:
        kinds.append("HorizontalPodAutoscaler")
    if settings.disruption_budget:
        kinds.append("PodDisruptionBudget")
    return kinds


def check_gpus(device: str, gpus: int | None) -> None:
    if device == "cpu" and gpus:
        raise InputError(
            f"GPUS={gpus} would reserve what a cpu image cannot use.",
            "Leave GPUS out, or build with DEVICE=gpu.",
        )


def warn_of_surprises(workload: Workload) -> None:
    settings = workload.settings
    if workload.max_surge == 0 and settings.replicas == 1:
        progress.warn(
            "With one replica and no surge, each update means downtime: the old pod stops before the new one "
            "starts. Set REPLICAS=2, or MAX_SURGE=1 if there is room for one more pod%s.",
            " and its GPU" if workload.gpus else "",
        )
    if not workload.image.digest:
        progress.warn(
            "%s has no digest, so nodes may run different images under that name, and a new push to it "
            "starts no rollout. Give the repository@sha256:... that `torchcrate push` prints.",
            workload.image,
        )
    if workload.gpus > 1:
        progress.warn("A pod's server uses one GPU. To use %d, raise REPLICAS, not GPUS.", workload.gpus)
    if workload.facts.device == "gpu" and not workload.gpus:
        slow = "" if workload.facts.precision == "fp32" else f", where {workload.facts.precision} can be slow"
        progress.note("GPUS=0: this gpu image will run on the CPU%s.", slow)
    if settings.disruption_budget and settings.replicas == 1:
        progress.warn("A disruption budget cannot keep a single pod up through a drain. Set REPLICAS=2.")
    if settings.kserve_public and not settings.token_secret:
        progress.warn(
            "KSERVE_PUBLIC opens the model to all who reach the cluster's gateway. Set TOKEN_SECRET."
        )
    if settings.gpu_resource != GPU and not workload.gpus:
        progress.warn("GPU_RESOURCE has no effect, since this pod asks for no GPU.")
    sizes = [name for name, _ in settings.server_env if name.removeprefix("TORCHCRATE_") in _MEMORY_VARIABLES]
    if settings.memory and sizes:
        progress.warn("MEMORY=%s is the limit, so it does not follow %s.", settings.memory, ", ".join(sizes))
    if settings.autoscale_queue and not (settings.prometheus or settings.kube_patch):
        progress.warn(
            "AUTOSCALE_QUEUE needs Prometheus to scrape the pods. Set PROMETHEUS=1, or add a ServiceMonitor "
            "with KUBE_PATCH."
        )
    if (settings.prometheus or settings.autoscale_queue) and settings.token_secret:
        progress.warn("The token also guards /metrics: give it to Prometheus' scrape job as `authorization`.")
