"""The pod, which a Deployment and an InferenceService share."""

from collections.abc import Iterator

from torchcrate.builder import cache
from torchcrate.builder.image.metadata import USER_ID
from torchcrate.builder.kubernetes.names import REVISION_LABEL, labels
from torchcrate.builder.kubernetes.resources import resources, workers
from torchcrate.builder.kubernetes.workload import Object, Workload
from torchcrate.builder.settings.deploy import GPU

# Routing lags a pod's termination, so the pod serves on for a moment before it gets SIGTERM.
_PAUSE_SECONDS = 5
# After the server's drain, for its last refusals to go out.
_EXIT_SECONDS = 10
_CONFIG_MAP_FIELDS = ("configMap", "configMapRef", "configMapKeyRef")
CONTAINER, KSERVE_CONTAINER = "server", "kserve-container"
_METADATA = ("labels", "annotations")
# What a predictor holds beside the fields of its pod.
_KSERVE_FIELDS = (
    *("minReplicas", "maxReplicas", "scaleMetric", "scaleMetricType", "scaleTarget", "autoScaling"),
    *("deploymentStrategy", "containerConcurrency", "timeout", "canaryTrafficPercent", "logger", "batcher"),
)


def pod_template(workload: Workload) -> Object:
    spec = _spec(workload)
    annotations: dict[str, str] = {}
    if workload.weights_known:
        annotations["torchcrate.dev/weights"] = f"sha256:{workload.facts.weights.sha256}"
    if workload.settings.prometheus:
        annotations |= {
            "prometheus.io/scrape": "true",
            "prometheus.io/port": str(workload.settings.server.port),
            "prometheus.io/path": "/metrics",
        }
    revision = {REVISION_LABEL: cache.key_of(spec, annotations)[:12]}
    metadata = {"labels": labels(workload.name) | revision}
    if annotations:
        metadata["annotations"] = annotations
    return {"metadata": metadata, "spec": spec}


def pod_of(owner: Object) -> Object:
    """The pod template of a Deployment or an InferenceService. It shares its parts with `owner`."""
    if owner["kind"] == "Deployment":
        return dict(owner["spec"]["template"])
    predictor = owner["spec"]["predictor"]
    metadata = {key: predictor[key] for key in _METADATA if key in predictor}
    spec = {key: value for key, value in predictor.items() if key not in (*_METADATA, *_KSERVE_FIELDS)}
    return {"metadata": metadata, "spec": spec}


def config_map_references(part: object) -> Iterator[Object]:
    """The places in a pod, or in a part of one, that hold the `name` of a ConfigMap."""
    if isinstance(part, list):
        for item in part:
            yield from config_map_references(item)
    elif isinstance(part, dict):
        for key, value in part.items():
            if key in _CONFIG_MAP_FIELDS and isinstance(value, dict) and "name" in value:
                yield value
            else:
                yield from config_map_references(value)


def config_maps_of(pod: Object, objects: list[Object]) -> list[Object]:
    """Those among `objects` that the pod reads."""
    names = [reference["name"] for reference in config_map_references(pod["spec"])]
    return [item for item in objects if item["kind"] == "ConfigMap" and item["metadata"]["name"] in names]


def _spec(workload: Workload) -> Object:
    settings = workload.settings
    spec: Object = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _PAUSE_SECONDS + settings.server.drain_timeout + _EXIT_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER_ID,
            "runAsGroup": USER_ID,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    if workload.gpus:
        # Nodes with MIG or shared GPUs usually keep the plain taint.
        taints = dict.fromkeys([GPU, settings.gpu_resource])
        spec["tolerations"] = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    if settings.node_selector:
        spec["nodeSelector"] = dict(settings.node_selector)
    if settings.runtime_class:
        spec["runtimeClassName"] = settings.runtime_class
    if settings.pull_secret:
        spec["imagePullSecrets"] = [{"name": settings.pull_secret}]
    return spec | {
        "containers": [_container(workload)],
        "volumes": [{"name": "tmp", "emptyDir": {"sizeLimit": "2Gi"}}],
    }


def _container(workload: Workload) -> Object:
    kserve, server = workload.settings.kserve, workload.settings.server
    # KServe routes to the first, and gives its Service the others under their own numbers.
    ports = {"http": server.port, **({"grpc": server.grpc_port} if server.grpc_port else {})}
    return {
        "name": KSERVE_CONTAINER if kserve else CONTAINER,
        "image": str(workload.image),
        "ports": [{"name": name, "containerPort": port, "protocol": "TCP"} for name, port in ports.items()],
        "env": _environment(workload),
        "resources": resources(workload),
        # Ten minutes to load, warm up and pass the self-check.
        "startupProbe": _probe("/health/ready", server.port, period=2, failures=300),
        "readinessProbe": _probe("/health/ready", server.port, period=5, failures=3),
        "livenessProbe": _probe("/health/live", server.port, period=10, failures=6),
        "lifecycle": {"preStop": {"sleep": {"seconds": _PAUSE_SECONDS}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
    }


def _environment(workload: Workload) -> list[Object]:
    settings = workload.settings
    variables: list[Object] = [{"name": "TORCHCRATE_DEVICE", "value": "gpu" if workload.gpus else "cpu"}]
    # The memory is sized for these. If its CPU limit were taken off, the server would count the node's cores.
    variables.append({"name": "TORCHCRATE_WORKERS", "value": str(workers(workload))})
    if workload.facts.device == "gpu" and not workload.gpus:
        # Otherwise NVIDIA's runtime shows all of a node's GPUs to a pod that asked for none.
        variables.append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
    if settings.token_secret:
        name, _, key = settings.token_secret.partition(":")
        source = {"secretKeyRef": {"name": name, "key": key or "token"}}
        variables.append({"name": "TORCHCRATE_TOKEN", "valueFrom": source})
    if settings.grpc:
        variables.append({"name": "TORCHCRATE_GRPC_PORT", "value": str(settings.server.grpc_port)})
    if settings.kserve:
        variables.append({"name": "PROTOCOL", "value": "v2"})
        # KServe's clients call the model by the object's name, which may differ from the model's.
        variables.append({"name": "TORCHCRATE_SERVED_NAME", "value": workload.name})
    ours = {variable["name"] for variable in variables}
    # Kubernetes expands $(NAME) in a value, and reads $$ as one dollar sign.
    given = [{"name": name, "value": text.replace("$", "$$")} for name, text in settings.server_env]
    return variables + [variable for variable in given if variable["name"] not in ours]


def _probe(path: str, port: int, *, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }
