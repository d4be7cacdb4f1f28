"""Running the server's start-up check in the cluster, as a Job that is removed whatever happens."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from torchcrate.builder import parallel, progress
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.kubernetes import additions, diagnosis, manifests, nodes, rollout
from torchcrate.builder.kubernetes.diagnosis import Diagnosis, condition
from torchcrate.builder.kubernetes.job import check_job, with_own_config_maps
from torchcrate.builder.kubernetes.kubectl import Cluster
from torchcrate.builder.kubernetes.pod import CONTAINER, KSERVE_CONTAINER, pod_of
from torchcrate.builder.kubernetes.workload import Object, Workload

_JOBS = "jobs.batch"
_RIGHTS = (("create", _JOBS), ("get", _JOBS), ("delete", _JOBS), ("list", "pods"))
_REMOVAL_SECONDS = 15
_WHAT = "The check on the cluster"
_GPU_IS_TAKEN = (
    "The check needs a GPU of its own, beside those of the running pods. Free one or add a node with one "
    "(and NVIDIA's device plugin), check GPU_RESOURCE, or leave ON_CLUSTER out."
)


@dataclass(frozen=True)
class CheckResult:
    """A start-up check that passed, and where."""

    device: str  # "cpu" or "cuda"
    device_name: str
    gpu_exercised: bool
    driver: str  # NVIDIA's; empty on a CPU, or if neither the pod nor its node tells
    batch_sizes: tuple[int, ...]
    speed_ups: str
    error: float | None
    warnings: tuple[str, ...]  # the server's, such as of a speed-up that it dropped
    node: str
    context: str
    namespace: str
    passed: bool = True


def check_access(cluster: Cluster) -> None:
    """Before anything is built or pushed."""
    cluster.require_namespace()

    def is_denied(verb: str, kind: str) -> bool:
        answer = cluster.run("auth", "can-i", verb, kind, problem="Cannot ask for your rights", check=False)
        return answer.stdout.startswith("no")

    answers = parallel.in_parallel(partial(is_denied, *right) for right in _RIGHTS)
    if denied := [" ".join(right) for right, no in zip(_RIGHTS, answers, strict=True) if no]:
        raise InputError(
            f"ON_CLUSTER runs a Job, and in {cluster} you may not {', '.join(denied)}.",
            "Have that added to your role, or choose another NAMESPACE.",
        )


def run(cluster: Cluster, workload: Workload) -> CheckResult:
    """Raises StepError unless the pod started and its server turned ready, on a GPU if it asked for one."""
    objects = manifests.objects(workload)
    deadline = workload.settings.rollout_deadline
    job = check_job(pod_of(objects[0]), workload.name, secrets.token_hex(4), deadline)
    name = job["metadata"]["name"]
    needed = with_own_config_maps(job, objects)
    with (
        progress.step(f"Running the start-up check as job/{name} in {cluster}"),
        additions.created_temporarily(cluster, needed),
        _created(cluster, job),
    ):
        [pod] = rollout.watch(cluster, partial(_look, cluster, name), deadline, _WHAT).new_pods
    result = read_result(pod, cluster, needs_gpu=bool(workload.gpus))
    if result.gpu_exercised and not result.driver:
        result = replace(result, driver=nodes.driver_of(cluster, result.node))
    return result


def read_result(pod: Object, cluster: Cluster, *, needs_gpu: bool) -> CheckResult:
    """From a pod whose server's container has ended with status 0."""
    said, node = _ending(pod).get("message", ""), pod["spec"]["nodeName"]
    try:
        ready = json.loads(said)
        on_gpu = ready["device"] == "cuda"
        result = CheckResult(
            device=ready["device"],
            device_name=ready["device_name"],
            gpu_exercised=on_gpu,
            driver=ready["driver"] if on_gpu else "",
            batch_sizes=tuple(ready["batch_sizes"]),
            speed_ups=ready["speed_ups"],
            error=ready["check_error"],
            warnings=tuple(ready["warnings"]),
            node=node,
            context=cluster.context,
            namespace=cluster.namespace,
        )
    except (ValueError, KeyError, TypeError) as error:
        raise StepError(
            f"{_WHAT} failed: its container ended without a verdict.\n    {said}".rstrip(),
            "Check whether a policy of the cluster changes the pod's command or its termination message.",
        ) from error
    if needs_gpu and not on_gpu:
        raise StepError(
            f"{_WHAT} failed: the pod asked for a GPU, but the model ran on the CPU of the node {node}.",
            "Check that nothing sets TORCHCRATE_DEVICE to cpu or auto in the pod.",
        )
    return result


@contextmanager
def _created(cluster: Cluster, job: Object) -> Iterator[None]:
    try:
        cluster.run("create", "--filename=-", stdin=json.dumps(job), problem="Cannot create the check's Job")
        yield
    finally:
        _remove(cluster, job["metadata"]["name"])


def _remove(cluster: Cluster, name: str) -> None:
    """Never raises, since that would hide the verdict."""
    delete = ("delete", f"{_JOBS}/{name}", "--ignore-not-found")
    try:
        cluster.run(*delete, "--wait=false", problem=f"Cannot remove job/{name}")
    except StepError as error:
        progress.warn(
            "%s\nIt expires by itself. To remove it now: %s", error.problem, cluster.command(*delete)
        )
        return
    # Whatever comes next may need the pod's GPU.
    ends = time.monotonic() + _REMOVAL_SECONDS
    with suppress(StepError):
        while _pods(cluster, name) and time.monotonic() < ends:
            time.sleep(0.5)


def _pods(cluster: Cluster, job: str) -> list[Object]:
    return cluster.get("pods", f"--selector=batch.kubernetes.io/job-name={job}")


def _ending(pod: Object) -> Object:
    """How the server's container ended, if it has. A sidecar may run on, and keep the Job from completing."""
    # By name, since a service mesh may put its proxy first.
    found = {item["name"]: item for item in pod.get("status", {}).get("containerStatuses", [])}
    server = found.get(KSERVE_CONTAINER) or found.get(CONTAINER, {})
    return dict(server.get("state", {}).get("terminated", {}))


def _look(cluster: Cluster, name: str) -> rollout.View:
    pods = _pods(cluster, name)[:1]
    done, trouble = judge(pods[0]) if pods else (False, _job_trouble(cluster, name))
    remark = "" if pods else "The Job has no pod: a quota, a policy or a queue may hold it back."
    return rollout.View(done, ready=0, new_pods=pods, any_stopping=False, trouble=trouble, remark=remark)


def judge(pod: Object) -> tuple[bool, Diagnosis | None]:
    """Whether the pod has passed, and else what is wrong with it so far."""
    if (server := _ending(pod)).get("exitCode") != 0:
        return False, _pod_trouble(pod)
    # The Deployment's pod would never turn ready without its sidecars.
    down = [item for item in pod["status"]["containerStatuses"] if _is_down(item, server)]
    if not down:
        return True, None
    return False, _pod_trouble(pod | {"status": {"containerStatuses": down}})


def _is_down(container: Object, server: Object) -> bool:
    """It has not started, or failed before the server ended. A later failure may follow from that end."""
    state = container.get("state", {})
    ended = state.get("terminated", {})
    return "waiting" in state or bool(ended.get("exitCode") and _end_time(ended) < _end_time(server))


def _end_time(ended: Object) -> str:
    return ended.get("finishedAt") or ""


def _pod_trouble(pod: Object) -> Diagnosis | None:
    if not (found := diagnosis.of_pod(pod)):
        return None
    if found.cause == diagnosis.NO_FREE_GPU:
        return replace(found, remedy=_GPU_IS_TAKEN)
    if node := pod["spec"].get("nodeName"):
        found = replace(found, evidence=f"{found.evidence}\nNode: {node}".strip())
    # Unlike a Deployment, the Job does not try again.
    return replace(found, patience=0) if pod.get("status", {}).get("phase") == "Failed" else found


def _job_trouble(cluster: Cluster, name: str) -> Diagnosis | None:
    """Of a Job that has no pod."""
    job = next(iter(cluster.get(_JOBS, name)), None)
    if job is None or (failed := condition(job, "Failed")).get("status") == "True":
        said = failed.get("message", "") if job else ""
        return Diagnosis("its Job or its pod was removed before it had a verdict", said, "Run it again.")
    about = f"--field-selector=involvedObject.uid={job['metadata']['uid']},reason=FailedCreate"
    refusals = cluster.get_if_allowed("events", about)
    return diagnosis.refused(refusals[-1].get("message", "")) if refusals else None
