"""Putting a workload's objects into a cluster, taking them out, and going back after a failure."""

import json
from collections.abc import Iterable

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.kubernetes import additions, kserve, manifests, rollout
from torchcrate.builder.kubernetes.additions import address
from torchcrate.builder.kubernetes.kubectl import Cluster
from torchcrate.builder.kubernetes.names import INFERENCE_SERVICES, check_for_kserve, labels
from torchcrate.builder.kubernetes.workload import Object, Workload, kinds_made
from torchcrate.builder.kubernetes.yaml_text import to_yaml
from torchcrate.builder.settings.deploy import DeploySettings

_AUTOSCALER = "HorizontalPodAutoscaler"
# Every kind that torchcrate makes by itself, and kubectl's unambiguous name for it.
_KINDS = {
    "Deployment": "deployments.apps",
    "Service": "services",
    _AUTOSCALER: "horizontalpodautoscalers.autoscaling",
    "PodDisruptionBudget": "poddisruptionbudgets.policy",
    "InferenceService": INFERENCE_SERVICES,
}
_SERVER_METADATA = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")


def check(cluster: Cluster, name: str, settings: DeploySettings) -> list[Object]:
    """Find what would stop a deploy before anything is built or pushed. Return what is deployed now."""
    if settings.kserve:
        check_for_kserve(name, cluster.namespace)
    cluster.require_namespace()
    if settings.kserve and cluster.get_if_allowed(INFERENCE_SERVICES, name) is None:
        raise InputError(
            f"KServe is not installed, or not open to you, in {cluster}.", "Install it, or leave KSERVE out."
        )
    planned = additions.planned(cluster, name, settings)
    found = _found(cluster, name, planned)
    wanted = [item for item in found if item["kind"] in kinds_made(settings) or address(item) in planned]
    if taken := [item for item in wanted if not _is_ours(item, name)]:
        raise InputError(
            f"torchcrate did not make {_listed(taken)} in {cluster} for {name}, and will not change it.",
            "Choose another NAME or NAMESPACE.",
        )
    return [item for item in found if _is_ours(item, name)]


def deploy(cluster: Cluster, workload: Workload) -> int:
    """Apply and wait; return the number of ready pods. After a failure, the cluster is as it was before."""
    before = check(cluster, workload.name, workload.settings)
    wanted = manifests.objects(workload)
    _keep_scale(wanted[0], before, workload.settings)
    if workload.settings.kserve:
        kserve.adapt(cluster, wanted[0], before)
    unwanted = _without(before, wanted)
    # What the last patch added stays listed, in case this deploy is stopped before it has removed that.
    additions.record(_split(wanted)[0], _split([*wanted, *unwanted])[1])
    text = to_yaml(wanted)
    cluster.run("apply", "--dry-run=server", "--filename=-", stdin=text, problem="The manifests were refused")
    try:
        with progress.step(f"Rolling out {workload.name} to {cluster}"):
            # An autoscaler that is no longer wanted would fight the new number of replicas.
            _delete(cluster, [item for item in unwanted if item["kind"] == _AUTOSCALER])
            cluster.run("apply", "--filename=-", stdin=text, problem="Cannot apply the manifests")
            ready = rollout.wait(cluster, wanted[0], workload.settings.rollout_deadline)
    except StepError as failure:
        outcome = _recover(cluster, workload, before, wanted)
        raise StepError(failure.problem, f"{failure.remedy}\n{outcome}") from failure
    except KeyboardInterrupt:
        progress.warn("The rollout goes on in %s, and nothing will restore it if it fails.", cluster)
        raise
    _delete(cluster, unwanted)
    return ready


def undeploy(cluster: Cluster, name: str) -> list[str]:
    """Remove what `deploy` made under this name, and list it."""
    found = _found(cluster, name)
    ours = [item for item in found if _is_ours(item, name)]
    # What has an owner, such as KServe's Service, goes with that owner.
    if foreign := [item for item in _without(found, ours) if "ownerReferences" not in item["metadata"]]:
        progress.warn("Leaving %s, which torchcrate did not make.", _listed(foreign))
    own, added = _split(ours)
    # In this order, a failure leaves the list of what is still to be removed.
    _delete(cluster, added)
    _delete(cluster, own)
    return list(map(_title, ours))


def _found(cluster: Cluster, name: str, planned: Iterable[str] = ()) -> list[Object]:
    """What has this name, whoever made it, and what a patch has added or would add."""
    named = _named(cluster, name)
    recorded = additions.recorded(item for item in named if _is_ours(item, name))
    return named + additions.find(cluster, [*recorded, *planned])


def _split(items: list[Object]) -> tuple[list[Object], list[Object]]:
    """torchcrate's own objects, and those that a patch added."""
    own = [item for item in items if item["kind"] in _KINDS]
    return own, _without(items, own)


def _named(cluster: Cluster, name: str) -> list[Object]:
    deployments, services, *optional, inference_services = _KINDS.values()
    found = cluster.get_if_allowed(",".join([deployments, services, *optional]), name)
    if found is None:
        found = cluster.get(f"{deployments},{services}", name)
        found += [item for kind in optional for item in cluster.get_if_allowed(kind, name) or []]
    return found + (cluster.get_if_allowed(inference_services, name) or [])


def _is_ours(item: Object, name: str) -> bool:
    metadata = item["metadata"]
    marked = labels(name).items() <= metadata.get("labels", {}).items()
    # KServe copies the labels to the objects that it makes.
    return marked and not metadata.get("ownerReferences")


def _title(item: Object) -> str:
    return f"{item['kind'].lower()}/{item['metadata']['name']}"


def _listed(items: Iterable[Object]) -> str:
    return ", ".join(map(_title, items))


def _without(items: list[Object], others: list[Object]) -> list[Object]:
    addresses = set(map(address, others))
    return [item for item in items if address(item) not in addresses]


def _delete(cluster: Cluster, items: list[Object]) -> None:
    if items:
        names = map(address, items)
        cluster.run(
            "delete", *names, "--ignore-not-found", "--wait=false", problem=f"Cannot remove {_listed(items)}"
        )


def _keep_scale(owner: Object, before: list[Object], settings: DeploySettings) -> None:
    """Applying a Deployment that has lost its `replicas` would drop it to one pod for a while."""
    if owner["kind"] == "Deployment" and settings.max_replicas:
        running = next((item["spec"]["replicas"] for item in before if item["kind"] == "Deployment"), 0)
        owner["spec"]["replicas"] = min(max(running, settings.replicas), settings.max_replicas)


def _recover(cluster: Cluster, workload: Workload, before: list[Object], applied: list[Object]) -> str:
    """Go back to `before`, and return a sentence on how that went."""
    if not workload.settings.rollback:
        return f"ROLLBACK is off, so the failed version stays in {cluster}."
    previous = next((item for item in before if item["kind"] in ("Deployment", "InferenceService")), None)
    try:
        with progress.step("Restoring the previous version" if previous else "Removing the failed version"):
            _delete(cluster, _without(applied, before))
            for item in before:
                _put_back(cluster, item)
    except StepError as error:
        return f"The previous state could not be restored. {error.problem}"
    if not previous:
        return "There was no previous version, so the failed one was removed (ROLLBACK=0 keeps it)."
    # The short deadline that failed the new version need not be enough for the old one to start again.
    deadline = max(workload.settings.rollout_deadline, DeploySettings().rollout_deadline)
    try:
        with progress.step("Waiting for the previous version"):
            rollout.wait(cluster, previous, deadline)
    except StepError as error:
        return f"The previous version was restored, but is not ready either. {error.problem}"
    return "The previous version was restored and is ready."


def _put_back(cluster: Cluster, item: Object) -> None:
    """Unlike `rollout undo`, this also restores the replicas, the strategy and the other objects."""
    saved = {key: value for key, value in item.items() if key != "status"}
    saved["metadata"] = {key: value for key, value in item["metadata"].items() if key not in _SERVER_METADATA}
    problem = f"Cannot restore {_title(item)}"
    verb = "replace" if cluster.get(address(item)) else "create"
    # `replace` loses when a controller writes the object's status at the same moment.
    for last in (False, False, False, True):
        done = cluster.run(verb, "--filename=-", stdin=json.dumps(saved), problem=problem, check=last)
        if done.returncode == 0:
            return
