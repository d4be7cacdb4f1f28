"""A workload's objects, and their YAML. The same workload gives the same bytes."""

import re
import sys
from collections.abc import Iterable

import yaml

from torchcrate.builder.image.metadata import GRPC_PORT
from torchcrate.builder.kubernetes.names import labels
from torchcrate.builder.kubernetes.pod import pod_template
from torchcrate.builder.kubernetes.workload import Object, Workload

SERVICE_PORT = 80
KSERVE_MODE = "serving.kserve.io/deploymentMode"
# Knative, KServe's other mode, refuses much of this pod unless its operator has allowed each field.
STANDARD = "Standard"
# Without this label KServe makes an Ingress or an HTTPRoute.
CLUSTER_LOCAL = {"networking.kserve.io/visibility": "cluster-local"}

_PLAIN = re.compile(r"[A-Za-z/][-A-Za-z0-9/._@:]*")
_KEYWORDS = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"}


def objects(workload: Workload) -> list[Object]:
    settings = workload.settings
    if settings.kserve:
        made = [_inference_service(workload)]
    else:
        made = [_deployment(workload), _service(workload)]
        if settings.max_replicas:
            made.append(_autoscaler(workload))
    if settings.disruption_budget:
        made.append(_disruption_budget(workload))
    return made


def _object(workload: Workload, api: str, kind: str, spec: Object) -> Object:
    metadata: Object = {"name": workload.name}
    if workload.settings.namespace:
        metadata["namespace"] = workload.settings.namespace
    metadata["labels"] = labels(workload.name)
    return {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec}


def _strategy(workload: Workload) -> Object:
    surge = workload.max_surge
    return {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": int(surge == 0)}}


def _deployment(workload: Workload) -> Object:
    settings = workload.settings
    spec = {
        # Each apply would undo the autoscaler's choice.
        **({} if settings.max_replicas else {"replicas": settings.replicas}),
        "progressDeadlineSeconds": settings.rollout_deadline,
        "strategy": _strategy(workload),
        "selector": {"matchLabels": labels(workload.name)},
        "template": pod_template(workload),
    }
    deployment = _object(workload, "apps/v1", "Deployment", spec)
    deployment["metadata"]["annotations"] = {"kubernetes.io/change-cause": str(workload.image)}
    return deployment


def _service(workload: Workload) -> Object:
    ports = [{"name": "http", "port": SERVICE_PORT, "targetPort": "http"}]
    if workload.settings.grpc:
        ports.append(
            {"name": "grpc", "port": GRPC_PORT, "targetPort": "grpc", "appProtocol": "kubernetes.io/h2c"}
        )
    return _object(workload, "v1", "Service", {"selector": labels(workload.name), "ports": ports})


def _autoscaler(workload: Workload) -> Object:
    settings = workload.settings
    target = {"type": "Utilization", "averageUtilization": settings.autoscale_cpu}
    spec = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": workload.name},
        "minReplicas": settings.replicas,
        "maxReplicas": settings.max_replicas,
        "metrics": [{"type": "Resource", "resource": {"name": "cpu", "target": target}}],
    }
    return _object(workload, "autoscaling/v2", "HorizontalPodAutoscaler", spec)


def _disruption_budget(workload: Workload) -> Object:
    # Unlike minAvailable, this blocks no drain at any number of replicas.
    spec = {
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
        "selector": {"matchLabels": labels(workload.name)},
    }
    return _object(workload, "policy/v1", "PodDisruptionBudget", spec)


def _inference_service(workload: Workload) -> Object:
    settings = workload.settings
    template = pod_template(workload)
    predictor = {
        "minReplicas": settings.replicas,
        "maxReplicas": settings.max_replicas or settings.replicas,
        **({"scaleMetric": "cpu", "scaleTarget": settings.autoscale_cpu} if settings.max_replicas else {}),
        "deploymentStrategy": _strategy(workload),
        **template["metadata"],
        **template["spec"],
    }
    service = _object(workload, "serving.kserve.io/v1beta1", "InferenceService", {"predictor": predictor})
    service["metadata"]["annotations"] = {KSERVE_MODE: STANDARD}
    if not settings.kserve_public:
        service["metadata"]["labels"] |= CLUSTER_LOCAL
    return service


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    """Quote all but plain words: Kubernetes reads `y`, `1e3` and `0o7` as values, though PyYAML does not."""
    plain = _PLAIN.fullmatch(text) and text.lower() not in _KEYWORDS
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')


_Dumper.add_representer(str, _text)


def to_yaml(documents: Iterable[Object]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=sys.maxsize)
