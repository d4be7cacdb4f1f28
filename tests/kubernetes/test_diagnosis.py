"""States that the cluster tests cannot bring about."""

import pytest

from torchcrate.builder.ship.kubernetes import diagnosis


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
