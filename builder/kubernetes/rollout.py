"""Waiting for a rollout or another pod, and giving up as soon as it cannot succeed."""

import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass

from torchcrate.builder import progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.kubernetes import diagnosis
from torchcrate.builder.kubernetes.diagnosis import Diagnosis, condition, is_ready
from torchcrate.builder.kubernetes.kubectl import Cluster
from torchcrate.builder.kubernetes.names import INFERENCE_SERVICES, REVISION_LABEL, selector
from torchcrate.builder.kubernetes.workload import Object

_POLL_SECONDS = 1.5
_OUTAGE_SECONDS = 60
# What Cluster Autoscaler and Karpenter say of a pod for which they start a node.
_NODE_IS_COMING = ("TriggeredScaleUp", "Nominated")


@dataclass(frozen=True)
class View:
    """The cluster at one moment."""

    done: bool
    ready: int
    new_pods: list[Object]
    any_stopping: bool
    trouble: Diagnosis | None
    remark: str


def wait(cluster: Cluster, owner: Object, deadline: int) -> int:
    """Return the number of ready pods once the Deployment or InferenceService `owner` runs only new ones."""
    return watch(cluster, lambda: _look(cluster, owner), deadline, "The rollout").ready


def watch(cluster: Cluster, look: Callable[[], View], deadline: int, what: str) -> View:
    """Return the first view that is done, or raise that `what` failed, and why.

    The clock is ours, since a Deployment's own "deadline exceeded" can be left over from an earlier rollout.
    """
    progressed = answered = time.monotonic()
    most_ready = 0
    trouble: Diagnosis | None = None
    troubled_since = 0.0
    while True:
        try:
            view = look()
        except StepError:
            if time.monotonic() - answered > min(deadline, _OUTAGE_SECONDS):
                raise
            time.sleep(_POLL_SECONDS)
            continue
        answered = now = time.monotonic()
        if view.done:
            return view
        if view.ready > most_ready:
            most_ready, progressed = view.ready, now
            progress.note("New pods ready: %d", view.ready)
        if not view.trouble or not trouble or view.trouble.cause != trouble.cause:
            trouble, troubled_since = view.trouble, now
            if trouble and trouble.patience:
                progress.note("Still waiting, though %s.", trouble.cause)
        # Seen at least twice: at first sight it may be a pod that the controller is about to replace.
        if trouble and now - troubled_since > trouble.patience:
            if not (trouble.needs_room and _room_is_coming(cluster, view)):
                raise _failure(what, trouble)
            troubled_since = now
        if now - progressed > deadline:
            raise _failure(what, trouble or _overdue(cluster, view, deadline))
        time.sleep(_POLL_SECONDS)


def _look(cluster: Cluster, owner: Object) -> View:
    name = owner["metadata"]["name"]
    kserve = owner["kind"] == "InferenceService"
    template = owner["spec"]["predictor"] if kserve else owner["spec"]["template"]["metadata"]
    revision = template.get("labels", {}).get(REVISION_LABEL)

    def is_new(item: Object) -> bool:
        return bool(item["metadata"].get("labels", {}).get(REVISION_LABEL) == revision)

    found = cluster.get("deployments.apps,pods", f"--selector={selector(name)}")
    pods = [item for item in found if item["kind"] == "Pod"]
    staying = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    new_pods = list(filter(is_new, staying))
    deployments = [
        item for item in found if item["kind"] == "Deployment" and is_new(item["spec"]["template"])
    ]
    done = bool(deployments) and all(map(_rolled_out, deployments))
    remark = "" if deployments else "No Deployment runs this version: it was replaced, removed or never made."
    if kserve:
        service = next(iter(cluster.get(INFERENCE_SERVICES, name)), {})
        done = done and is_ready(service)
        remark = condition(service, "Ready").get("message", "" if deployments else "Is KServe running?")
    # Evicted pods linger, and say nothing about the ones that replaced them.
    alive = [pod for pod in new_pods if pod.get("status", {}).get("phase") != "Failed"]
    troubles = [*map(diagnosis.of_pod, alive or new_pods), *map(diagnosis.of_deployment, deployments)]
    return View(
        done=done,
        ready=sum(map(is_ready, new_pods)),
        new_pods=new_pods,
        any_stopping=len(staying) < len(pods),
        trouble=min(filter(None, troubles), key=lambda found: found.patience, default=None),
        remark=remark,
    )


def _rolled_out(deployment: Object) -> bool:
    status = deployment.get("status", {})
    counts = {status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas")}
    observed = status.get("observedGeneration", 0) >= deployment["metadata"]["generation"]
    return bool(observed and counts == {deployment["spec"]["replicas"]})


def _events(cluster: Cluster, view: View) -> list[Object]:
    """Of the first new pod that is not ready, oldest first."""
    for pod in view.new_pods:
        if not is_ready(pod):
            about = f"--field-selector=involvedObject.uid={pod['metadata']['uid']}"
            events = cluster.get_if_allowed("events", about) or []
            return sorted(
                events, key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or ""
            )
    return []


def _room_is_coming(cluster: Cluster, view: View) -> bool:
    return view.any_stopping or any(
        event.get("reason") in _NODE_IS_COMING for event in _events(cluster, view)
    )


def _overdue(cluster: Cluster, view: View, deadline: int) -> Diagnosis:
    events = [f"{event.get('reason')}: {event.get('message')}" for event in _events(cluster, view)[-4:]]
    return Diagnosis(
        f"no new pod turned ready for {deadline} s",
        "\n".join([view.remark, *events]).strip(),
        "If it was only slow, as a first pull of a large image is, raise ROLLOUT_DEADLINE.",
    )


def _failure(what: str, found: Diagnosis) -> StepError:
    evidence = f"\n{textwrap.indent(found.evidence, '    ')}" if found.evidence else ""
    return StepError(f"{what} failed: {found.cause}.{evidence}", found.remedy)
