"""Refusing an image that cannot run on a node's GPU, from the labels of NVIDIA's GPU feature discovery."""

from collections.abc import Mapping
from contextlib import suppress

from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.image.metadata import ModelFacts
from torchcrate.builder.image.wheels.gpus import CudaNeeds, Gpu, cuda_for
from torchcrate.builder.kubernetes import manifests, scheduling
from torchcrate.builder.kubernetes.kubectl import Cluster
from torchcrate.builder.kubernetes.pod import pod_of
from torchcrate.builder.kubernetes.workload import Object, Workload
from torchcrate.serving import runtimes

_PRODUCT = "nvidia.com/gpu.product"
# The second is deprecated, and all that older releases write.
_DRIVER_MAJOR = ("nvidia.com/cuda.driver-version.major", "nvidia.com/cuda.driver.major")
_SHOWN = 5


def with_gpu_labels(cluster: Cluster, workload: Workload) -> list[Object]:
    """The nodes that describe their GPU and could take the pod. Empty without the right to list nodes."""
    if not workload.gpus:
        return []
    found = [node for node in cluster.get_if_allowed("nodes") or [] if _gpu(node) != Gpu(None, None)]
    if not found:
        return []
    spec = pod_of(manifests.objects(workload)[0])["spec"]
    if name := spec.get("runtimeClassName"):
        for runtime_class in cluster.get_if_allowed("runtimeclasses.node.k8s.io", name) or []:
            spec = scheduling.with_runtime_class(spec, runtime_class)
    resource = workload.settings.gpu_resource
    return [node for node in found if scheduling.accepts(node, spec, resource, workload.gpus)]


def refuse_unfit(nodes: list[Object], facts: ModelFacts, labels: Mapping[str, str]) -> None:
    """One such node is enough, since the scheduler may choose it. `labels` are the image's."""
    own_build = runtimes.for_format(facts.format, facts.runtime).build_for("gpu")
    if not (needs := CudaNeeds.from_labels(labels, "" if own_build else facts.versions.get("torch", ""))):
        return
    unfit = [f"{_describe(node)}: {problem}" for node in nodes if (problem := needs.problem(_gpu(node)))]
    if not unfit:
        return
    remedies = []
    if cuda := cuda_for(list(map(_gpu, nodes))):
        remedies.append(f"build with {'FORMAT=torchscript ' if own_build else ''}CUDA={cuda}")
    if any((_gpu(node).driver or needs.driver) < needs.driver for node in nodes):
        remedies.append(f"update the driver to {needs.driver} or newer")
    fit = next((node for node in nodes if not needs.problem(_gpu(node))), None)
    remedies.append(f"choose other nodes with NODE_SELECTOR{_selector_for(fit, nodes, needs) if fit else ''}")
    more = [f"and {len(unfit) - _SHOWN} more"] if len(unfit) > _SHOWN else []
    remedy = ", or ".join(remedies)
    raise InputError(
        f"The image holds CUDA {needs.cuda}, for driver {needs.driver} or newer"
        f"{f' and {needs.gpus}' if needs.gpus else ''}. It cannot run on {len(unfit)} of the {len(nodes)} "
        "GPU nodes that its pod could land on:\n    " + "\n    ".join([*unfit[:_SHOWN], *more]),
        f"{'' if cuda else 'No one CUDA of the installed torch runs on all of these nodes. '}"
        f"{remedy[0].upper()}{remedy[1:]}.",
    )


def driver_of(cluster: Cluster, name: str) -> str:
    """The node's driver version, or nothing."""
    with suppress(StepError):
        return next(map(_driver, cluster.get("nodes", name)), "")
    return ""


def _labels(node: Object) -> dict[str, str]:
    return node["metadata"].get("labels") or {}


def _gpu(node: Object) -> Gpu:
    labels = _labels(node)
    driver = _driver(node).partition(".")[0]
    major, minor = (labels.get(f"nvidia.com/gpu.compute.{part}", "") for part in ("major", "minor"))
    capability = 10 * int(major) + int(minor) if major.isdecimal() and minor.isdecimal() else None
    return Gpu(int(driver) if driver.isdecimal() else None, capability)


def _driver(node: Object) -> str:
    labels = _labels(node)
    old = (labels.get(f"nvidia.com/cuda.driver.{part}") for part in ("major", "minor", "rev"))
    full = labels.get("nvidia.com/cuda.driver-version.full")
    return full or ".".join(filter(None, old)) or labels.get(_DRIVER_MAJOR[0], "")


def _describe(node: Object) -> str:
    known = [_labels(node).get(_PRODUCT), _driver(node) and f"driver {_driver(node)}"]
    return f"{node['metadata']['name']} ({', '.join(filter(None, known)) or 'unnamed GPU'})"


def _selector_for(fit: Object, nodes: list[Object], needs: CudaNeeds) -> str:
    """`=key=value`, if one label of `fit` leaves out every unfit node."""
    for key in (_PRODUCT, *_DRIVER_MAJOR):
        value = _labels(fit).get(key)
        if value and not any(needs.problem(_gpu(node)) for node in nodes if _labels(node).get(key) == value):
            return f"={key}={value}"
    return ""
