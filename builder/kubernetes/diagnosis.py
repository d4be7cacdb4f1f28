"""Why a pod is not turning ready, from what Kubernetes says about it."""

import re
from dataclasses import dataclass

from torchcrate.builder.kubernetes.workload import Object

NO_FREE_GPU = "no node has a free GPU"

_REFUSED = re.compile(
    r"unauthori[sz]ed|forbidden|denied|no basic auth|authori[sz]ation failed|authentication required", re.I
)
_ABSENT = re.compile(r"not found|manifest unknown|name unknown", re.I)
# In the words of the server, of CUDA, and of NVIDIA's container runtime.
_OLD_DRIVER = re.compile(
    r"driver[^.;]* is too old|driver version is insufficient|unsatisfied condition: cuda>=", re.I
)
_WRONG_ARCHITECTURE = re.compile(r"architecture is not among|no kernel image is available")
_ANOTHER_CUDA = "For an ONNX image, another CUDA or a B200 also takes FORMAT=torchscript."
_GPU_REMEDY = (
    "Check that the node has NVIDIA's driver and device plugin, and set RUNTIME_CLASS=nvidia where that is "
    "not its default runtime. GPUS=0 runs the image on the CPU."
)


@dataclass(frozen=True)
class Diagnosis:
    """`patience` is how many seconds the trouble may last before the rollout counts as failed."""

    cause: str
    evidence: str
    remedy: str
    patience: int = 0
    # Whether it may end when another pod goes, or a node comes.
    needs_room: bool = False


def condition(item: Object, kind: str) -> Object:
    conditions = item.get("status", {}).get("conditions") or []
    return next((found for found in conditions if found["type"] == kind), {})


def is_ready(item: Object) -> bool:
    return condition(item, "Ready").get("status") == "True"


def of_deployment(deployment: Object) -> Diagnosis | None:
    if deployment["spec"].get("paused"):
        return Diagnosis("the Deployment is paused", "", "Resume it with `kubectl rollout resume`.")
    failure = condition(deployment, "ReplicaFailure")
    return refused(failure.get("message", "")) if failure.get("status") == "True" else None


def refused(said: str) -> Diagnosis:
    return Diagnosis(
        "the cluster refuses to create the pod",
        said,
        "Check RUNTIME_CLASS, and the namespace's quota and policies against CPU, MEMORY and GPUS.",
        patience=15,
        needs_room=True,
    )


def of_pod(pod: Object) -> Diagnosis | None:
    if is_ready(pod):
        return None
    status = pod.get("status", {})
    if (scheduled := condition(pod, "PodScheduled")).get("reason") == "Unschedulable":
        return _unschedulable(scheduled.get("message", ""))
    # An init container is ready once it has done its work.
    starting = [item for item in status.get("initContainerStatuses", []) if not item.get("ready")]
    # Those come last, since one that runs as a sidecar is killed when a Job's server has ended.
    for container in (*status.get("containerStatuses", []), *starting):
        state = container.get("state", {})
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
        if ended and (ended.get("exitCode") or container not in starting):
            return _ended(pod, container["name"], ended)
        if "waiting" in state and (found := _waiting(state["waiting"])):
            return found
    if status.get("phase") == "Failed":
        return Diagnosis(
            f"the node gave up the pod ({status.get('reason', 'Failed')})",
            status.get("message", ""),
            "Check the node's free memory, disk and GPUs.",
            patience=60,
        )
    return None


def _unschedulable(said: str) -> Diagnosis:
    # Only a device's resource has a domain in its name.
    if re.search(r"Insufficient \S+/", said):
        cause = NO_FREE_GPU
        remedy = (
            "Free a GPU or add a node with one (and NVIDIA's device plugin), check GPU_RESOURCE, "
            "lower REPLICAS or MAX_SURGE, or run on the CPU with GPUS=0."
        )
    elif short := re.findall(r"Insufficient (cpu|memory)", said):
        cause = f"no node has enough free {' and '.join(sorted(set(short)))}"
        remedy = "Add a node, or lower CPU, MEMORY, REPLICAS or MAX_SURGE."
    else:
        cause = "no node accepts the pod"
        remedy = "Check NODE_SELECTOR against the nodes' labels, and the nodes' taints."
    return Diagnosis(cause, said.partition(" preemption:")[0], remedy, patience=60, needs_room=True)


def _ended(pod: Object, container: str, ended: Object) -> Diagnosis:
    said = ended.get("message", "").strip()
    certain = ended.get("reason") == "OOMKilled" or "OOM-killed" in said
    # A runtime can miss the kernel's notice, and then reports only the SIGKILL.
    if certain or ended.get("exitCode") == 137:
        containers = (*pod["spec"]["containers"], *pod["spec"].get("initContainers", []))
        spec = {found["name"]: found for found in containers}.get(container, {})
        limit = spec.get("resources", {}).get("limits", {}).get("memory", "the node's")
        doubt = "" if certain else "was killed, and probably "
        return Diagnosis(
            f"the pod {doubt}ran out of memory (its limit is {limit})",
            said,
            "Raise MEMORY, or build with a smaller BATCH_SIZE or IMAGE_SIZE.",
        )
    if "out of memory" in said.lower():
        return Diagnosis(
            "the model ran out of memory on its device",
            said,
            "Build with a smaller BATCH_SIZE or PRECISION=fp16, or choose a larger GPU with NODE_SELECTOR.",
        )
    if _OLD_DRIVER.search(said):
        return Diagnosis(
            "the node's NVIDIA driver is too old for the image's CUDA",
            said,
            "Update the driver, or choose other nodes with NODE_SELECTOR: CUDA 12 needs driver 525 or newer."
            if re.search(r"(for CUDA |cuda>=)12\.", said)
            else "Build with CUDA=12.6, which needs only driver 525, or update the driver to 580 or newer. "
            + _ANOTHER_CUDA,
        )
    if _WRONG_ARCHITECTURE.search(said):
        return Diagnosis(
            "the image's CUDA has no code for the architecture of the node's GPU",
            said,
            "Build with CUDA=12.6 for a GPU older than Turing, such as a V100, or CUDA=13.0 for Blackwell. "
            f"Or choose another GPU with NODE_SELECTOR. {_ANOTHER_CUDA}",
        )
    if "TORCHCRATE_DEVICE" in said:
        return Diagnosis("the pod got no usable GPU", said, _GPU_REMEDY)
    if "self-check" in said.lower():
        return Diagnosis(
            "the pod failed its self-check",
            said,
            "The model does not give the answer that it gave when it was built. "
            "`torchcrate smoke IMAGE` tells whether the image or the node is at fault.",
        )
    if "exec format error" in said:
        return Diagnosis(
            "the image is for another processor than the node's",
            said,
            "Build for the node with PLATFORM, or set NODE_SELECTOR=kubernetes.io/arch=amd64.",
        )
    return Diagnosis(
        f"the pod's container {container} exited with status {ended.get('exitCode')}",
        said,
        "`torchcrate smoke IMAGE` runs the image's self-check on this machine.",
    )


def _waiting(waiting: Object) -> Diagnosis | None:
    reason, said = waiting.get("reason", ""), waiting.get("message", "")
    if reason in ("ErrImagePull", "ImagePullBackOff"):
        return _pull(said)
    if reason == "CreateContainerConfigError":
        return Diagnosis(
            "the pod's configuration is incomplete",
            said,
            "TOKEN_SECRET=NAME[:KEY] must name a Secret in this namespace, and its key if not `token`. "
            "Any Secret or ConfigMap that KUBE_PATCH refers to must be there too.",
            patience=10,
        )
    if reason.endswith("Error") or reason.startswith(("Err", "Invalid")):
        return Diagnosis(
            f"the node cannot start the container ({reason})", said, "Check the node's runtime.", patience=30
        )
    return None


def _pull(said: str) -> Diagnosis:
    # The image's own name may hold any of the words looked for.
    words = re.sub(r"\S*/\S*", "", said)
    if _REFUSED.search(words):
        return Diagnosis(
            "the registry refused the pull",
            said,
            "Store a login with `kubectl create secret docker-registry`, and name it in PULL_SECRET.",
        )
    if _ABSENT.search(words):
        return Diagnosis(
            "the pull failed, as the registry does not have the image",
            said,
            "Push it with `torchcrate push`, or check the image's name.",
        )
    return Diagnosis(
        "the node cannot pull the image",
        said,
        "Check that the nodes reach the registry by this name, trust its certificate and have free disk.",
        patience=60,
    )
