"""Which nodes a pod could land on, and which images their GPUs can run."""

from dataclasses import replace

import pytest

from tests.kubernetes.workloads import RESNET50
from torchcrate.builder.errors import InputError
from torchcrate.builder.image import metadata
from torchcrate.builder.image.wheels import gpus
from torchcrate.builder.kubernetes import nodes, scheduling
from torchcrate.serving.runtimes.onnx_cuda import BUILD

# Compute capabilities, from https://developer.nvidia.com/cuda-gpus.
CAPABILITIES = {"K80": "3.7", "V100": "7.0", "T4": "7.5", "H100": "9.0", "B200": "10.0", "GB10": "12.1"}
TORCH = {
    "12.6": ("525", "Maxwell to Hopper (sm 50-90)"),
    "12.8": ("525", "Turing to Blackwell (sm 75-120)"),
    "13.0": ("580", "Turing to Blackwell (sm 75-120)"),
}


def node(product="T4", driver="580", key="driver-version", **spec):
    major, minor = CAPABILITIES[product].split(".")
    labels = {
        "nvidia.com/gpu.product": product,
        f"nvidia.com/cuda.{key}.major": driver,
        "nvidia.com/gpu.compute.major": major,
        "nvidia.com/gpu.compute.minor": minor,
    }
    metadata = {"name": product.lower(), "labels": labels}
    return {"metadata": metadata, "spec": spec, "status": {"allocatable": {"nvidia.com/gpu": "1"}}}


@pytest.mark.parametrize(
    ("torch", "cuda", "found", "remedy"),
    [
        ("2.14.1", "13.0", [node(), node("B200"), node("GB10")], None),
        ("2.14.1", "13.0", [node(driver="550")], "Build with CUDA=12.6, or update the driver to 580"),
        ("2.14.1", "13.0", [node(driver="550", key="driver")], "Build with CUDA=12.6"),
        ("2.14.1", "13.0", [node("V100")], "Build with CUDA=12.6, or choose"),
        ("2.14.1", "13.0", [node("V100"), node()], "NODE_SELECTOR=nvidia.com/gpu.product=T4."),
        ("2.14.1", "12.6", [node("B200")], "Build with CUDA=13.0"),
        ("2.14.1", "12.6", [node("V100"), node("B200")], "No one CUDA"),
        ("2.14.1", "12.6", [node("K80")], "No one CUDA"),
        ("2.11.0", "13.0", [node("B200", "570")], "Build with CUDA=12.8"),
        ("2.11.0", "12.8", [node("V100")], "Build with CUDA=12.6"),
        ("2.10.0", "12.8", [node("V100")], None),
        ("2.14.1", "onnx", [node("H100"), node("GB10")], None),
        ("2.14.1", "onnx", [node("B200")], "Build with FORMAT=torchscript CUDA=13.0"),
    ],
)
def test_an_image_is_refused_with_the_cuda_that_would_run(monkeypatch, torch, cuda, found, remedy):
    monkeypatch.setattr(gpus, "version", lambda _: torch)
    facts = replace(RESNET50, versions={"torch": torch}, format="onnx" if cuda == "onnx" else "torchscript")
    values = (cuda, *TORCH[cuda]) if cuda in TORCH else (BUILD.cuda, "580", BUILD.gpus)
    labels = dict(zip((metadata.CUDA_LABEL, metadata.DRIVER_LABEL, metadata.GPUS_LABEL), values, strict=True))
    try:
        nodes.refuse_unfit(found, facts, labels)
    except InputError as error:
        assert remedy and remedy in error.remedy
    else:
        assert remedy is None


def requiring(*terms):
    rules = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": list(terms)}}
    return {"affinity": {"nodeAffinity": rules}}


def rule(key, operator, *values):
    return {"matchExpressions": [{"key": f"nvidia.com/{key}", "operator": operator, "values": list(values)}]}


TAINTED = node(taints=[{"key": "team", "value": "ads", "effect": "NoSchedule"}])


@pytest.mark.parametrize(
    ("found", "spec", "accepted"),
    [
        (node(), {"nodeSelector": {"nvidia.com/gpu.product": "T4"}}, True),
        (node(), {"nodeSelector": {"nvidia.com/gpu.product": "L4"}}, False),
        (node(unschedulable=True), {}, False),
        (node() | {"status": {"allocatable": {"nvidia.com/mig-1g.10gb": "7"}}}, {}, False),
        (TAINTED, {"tolerations": [{"key": "team", "value": "vision"}]}, False),
        (TAINTED, {"tolerations": [{"key": "team", "value": "ads"}]}, True),
        (TAINTED, {"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}, False),
        (
            TAINTED,
            scheduling.with_runtime_class({}, {"scheduling": {"tolerations": [{"operator": "Exists"}]}}),
            True,
        ),
        (node(taints=[{"key": "spot", "effect": "PreferNoSchedule"}]), {}, True),
        (node(), requiring(rule("gpu.product", "NotIn", "T4")), False),
        (node(), requiring(rule("gpu.product", "In", "L4"), rule("gpu.compute.major", "Gt", "6")), True),
        (node(), requiring(rule("gpu.compute.major", "Gt", "7"), rule("mig.capable", "Exists")), False),
    ],
)
def test_only_nodes_that_the_pod_could_land_on_count(found, spec, accepted):
    assert scheduling.accepts(found, spec, "nvidia.com/gpu", 1) == accepted
