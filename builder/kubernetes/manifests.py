"""A workload's objects. The same workload gives the same bytes."""

from torchcrate.builder.kubernetes import patch
from torchcrate.builder.kubernetes.names import labels
from torchcrate.builder.kubernetes.pod import pod_template
from torchcrate.builder.kubernetes.workload import API_VERSIONS, Object, Workload, kinds_made
from torchcrate.builder.settings.deploy import GRPC_PORT

SERVICE_PORT = 80
QUEUE_METRIC = "torchcrate_queue_depth"
KSERVE_MODE = "serving.kserve.io/deploymentMode"
# Knative, KServe's other mode, refuses much of this pod unless its operator has allowed each field.
STANDARD = "Standard"
# Without this label KServe makes an Ingress or an HTTPRoute.
CLUSTER_LOCAL = {"networking.kserve.io/visibility": "cluster-local"}


def objects(workload: Workload) -> list[Object]:
    """With KUBE_PATCH applied. The first is the Deployment or the InferenceService."""
    makers = {
        "Deployment": _deployment,
        "Service": _service,
        "HorizontalPodAutoscaler": _autoscaler,
        "PodDisruptionBudget": _disruption_budget,
        "InferenceService": _inference_service,
    }
    made = [makers[kind](workload) for kind in kinds_made(workload.settings)]
    return patch.apply(made, workload) if workload.settings.kube_patch else made


def _object(workload: Workload, kind: str, spec: Object) -> Object:
    metadata: Object = {"name": workload.name}
    if workload.settings.namespace:
        metadata["namespace"] = workload.settings.namespace
    metadata["labels"] = labels(workload.name)
    return {"apiVersion": API_VERSIONS[kind], "kind": kind, "metadata": metadata, "spec": spec}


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
    deployment = _object(workload, "Deployment", spec)
    deployment["metadata"]["annotations"] = {"kubernetes.io/change-cause": str(workload.image)}
    return deployment


def _service(workload: Workload) -> Object:
    ports = [{"name": "http", "port": SERVICE_PORT, "targetPort": "http"}]
    if workload.settings.grpc:
        ports.append(
            {"name": "grpc", "port": GRPC_PORT, "targetPort": "grpc", "appProtocol": "kubernetes.io/h2c"}
        )
    return _object(workload, "Service", {"selector": labels(workload.name), "ports": ports})


def _autoscaler(workload: Workload) -> Object:
    settings = workload.settings
    metrics: list[Object] = []
    if settings.autoscale_queue:
        queued = {"type": "AverageValue", "averageValue": str(settings.autoscale_queue)}
        metrics.append({"type": "Pods", "pods": {"metric": {"name": QUEUE_METRIC}, "target": queued}})
    if not metrics or "autoscale_cpu" in settings.model_fields_set:
        used = {"type": "Utilization", "averageUtilization": settings.autoscale_cpu}
        metrics.append({"type": "Resource", "resource": {"name": "cpu", "target": used}})
    spec = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": workload.name},
        "minReplicas": settings.replicas,
        "maxReplicas": settings.max_replicas,
        "metrics": metrics,
    }
    return _object(workload, "HorizontalPodAutoscaler", spec)


def _disruption_budget(workload: Workload) -> Object:
    # Unlike minAvailable, this blocks no drain at any number of replicas.
    spec = {
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
        "selector": {"matchLabels": labels(workload.name)},
    }
    return _object(workload, "PodDisruptionBudget", spec)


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
    service = _object(workload, "InferenceService", {"predictor": predictor})
    service["metadata"]["annotations"] = {KSERVE_MODE: STANDARD}
    if not settings.kserve_public:
        service["metadata"]["labels"] |= CLUSTER_LOCAL
    return service
