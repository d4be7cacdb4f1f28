"""States that the cluster tests cannot bring about."""

import pytest

from torchcrate.builder.kubernetes import diagnosis
from torchcrate.serving import runtimes
from torchcrate.serving.errors import DeviceError
from torchcrate.serving.runtimes.pytorch import devices


def pod(**status):
    return {"spec": {"containers": [{"name": "server"}]}, "status": status}


def waiting(reason, message=""):
    return pod(
        containerStatuses=[{"name": "server", "state": {"waiting": {"reason": reason, "message": message}}}]
    )


def ended(message, status=1):
    last = {"terminated": {"exitCode": status, "reason": "Error", "message": message}}
    state = {"waiting": {"reason": "CrashLoopBackOff"}}
    return pod(containerStatuses=[{"name": "server", "state": state, "lastState": last}])


def unschedulable(message):
    return pod(conditions=[{"type": "PodScheduled", "reason": "Unschedulable", "message": message}])


@pytest.mark.parametrize(
    ("state", "cause", "final"),
    [
        (waiting("ErrImagePull", "failed to authorize: unexpected status: 403 Forbidden"), "refused", True),
        (waiting("ErrImagePull", 'pull "r.example/denied@sha256:0": i/o timeout'), "cannot pull", False),
        (waiting("CreateContainerError", "no runtime"), "cannot start", False),
        (ended("CUDA out of memory. Tried to allocate 2.00 GiB"), "out of memory on its device", True),
        (ended("exec /usr/bin/python3: exec format error"), "another processor", True),
        (ended("Loading", 137), "probably ran out of memory", True),
        (ended("Segmentation fault"), "exited with status 1", True),
        (unschedulable("0/3 nodes are available: 3 Insufficient memory."), "free memory", False),
        (pod(phase="Failed", reason="Evicted", message="The node was low on resource"), "Evicted", False),
    ],
)
def test_causes(state, cause, final):
    found = diagnosis.of_pod(state)
    assert cause in found.cause
    assert found.evidence
    assert (found.patience == 0) == final


def test_a_pod_on_its_way_is_no_trouble():
    assert diagnosis.of_pod(pod()) is None
    assert diagnosis.of_pod(waiting("ContainerCreating")) is None


def test_a_ready_pod_is_forgiven_an_earlier_crash():
    recovered = ended("killed")
    recovered["status"]["conditions"] = [{"type": "Ready", "status": "True"}]
    assert diagnosis.of_pod(recovered) is None


def termination_log(monkeypatch, cuda_said, cuda):
    """What the server writes to its termination log when CUDA says this."""
    torch = runtimes.named("torch")
    monkeypatch.setattr(torch, "gpu_problem", lambda: devices.name_the_cause(cuda_said, cuda, "sm_75 sm_90"))
    with pytest.raises(DeviceError) as raised:
        runtimes.choose_device(torch, "gpu", "gpu")
    return str(raised.value)


TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020)"
INSUFFICIENT = "CUDA error: CUDA driver version is insufficient for CUDA runtime version"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.mark.parametrize(
    ("cuda_said", "cuda", "cause", "remedy"),
    [
        (TOO_OLD, "13.0", "driver is too old", "CUDA=12.6"),
        (INSUFFICIENT, "13.2", "driver is too old", "CUDA=12.6"),
        ("Error 804: forward compatibility was attempted", "13.0", "driver is too old", "CUDA=12.6"),
        (INSUFFICIENT, "12.6", "driver is too old", "Update the driver"),
        (NO_KERNEL, "13.0", "architecture", "CUDA=12.6"),
        (NO_KERNEL, "12.6", "architecture", "CUDA=13.0"),
        ("No CUDA GPUs are available", "13.0", "no usable GPU", "device plugin"),
    ],
)
def test_a_gpu_that_cannot_be_used_gets_its_own_remedy(monkeypatch, cuda_said, cuda, cause, remedy):
    found = diagnosis.of_pod(ended(termination_log(monkeypatch, cuda_said, cuda)))
    assert cause in found.cause and remedy in found.remedy and found.patience == 0
    assert ("device plugin" in found.remedy) == (remedy == "device plugin")


@pytest.mark.parametrize(
    "said",
    [
        "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0",
        f"The self-check failed. {NO_KERNEL}",
    ],
)
def test_so_does_one_that_the_runtime_or_the_model_finds(said):
    assert "CUDA=12.6" in diagnosis.of_pod(ended(said)).remedy
