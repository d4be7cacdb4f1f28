"""The Job that starts a workload's pod once, out of the way of the pods that serve."""

import copy
from pathlib import Path

from torchcrate.builder.kubernetes.names import REVISION_LABEL, labels
from torchcrate.builder.kubernetes.pod import config_map_references, config_maps_of
from torchcrate.builder.kubernetes.workload import Object

# On the Job and its pod. Its value is the workload's name.
CHECK_LABEL = "torchcrate.dev/check"

_PROGRAM = Path(__file__).with_name("start_once.py")
_REPORT = "/dev/termination-log"
# These two end a Job whose command was killed, and could not remove it.
_DEADLINE_MARGIN_SECONDS = 60
_KEPT_SECONDS = 300


def check_job(pod: Object, name: str, suffix: str, deadline: int) -> Object:
    """`pod` is the final template of the Deployment or InferenceService `name`."""
    pod = copy.deepcopy(pod)
    metadata, spec = pod["metadata"], pod["spec"]
    # The Service, the Deployment, its autoscaler and the disruption budget all select by these.
    selected = {*labels(name), REVISION_LABEL}
    metadata["labels"] = {k: v for k, v in metadata["labels"].items() if k not in selected} | {
        CHECK_LABEL: name
    }
    (metadata.get("annotations") or {}).pop("prometheus.io/scrape", None)
    # Nothing sets this condition, so the pod is never ready, and no other Service sends it requests either.
    spec["readinessGates"] = [{"conditionType": CHECK_LABEL}]
    spec |= {"restartPolicy": "Never", "terminationGracePeriodSeconds": 2}

    server = spec["containers"][0]
    command = [*server.get("command", []), *server.pop("args", [])] or ["serve"]
    server["command"] = ["python3", "-c", _PROGRAM.read_text(encoding="utf-8"), _REPORT, *command]
    server["terminationMessagePath"] = _REPORT
    (server.get("lifecycle") or {}).pop("preStop", None)
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": f"{name[:48]}-check-{suffix}", "labels": {CHECK_LABEL: name}},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": deadline + _DEADLINE_MARGIN_SECONDS,
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": pod,
        },
    }


def with_own_config_maps(job: Object, objects: list[Object]) -> list[Object]:
    """Point the Job at copies of the patch's ConfigMaps, and give `objects` with the copies in their place.

    The cluster's own still hold the data of the running version, which the check must neither use nor change.
    """
    pod, copies = job["spec"]["template"], []
    for number, item in enumerate(config_maps_of(pod, objects)):
        name = f"{job['metadata']['name']}-{number}"
        copies.append(item | {"metadata": job["metadata"] | {"name": name}})
        for reference in config_map_references(pod["spec"]):
            if reference["name"] == item["metadata"]["name"]:
                reference["name"] = name
    return [*(item for item in objects if item["kind"] != "ConfigMap"), *copies]
