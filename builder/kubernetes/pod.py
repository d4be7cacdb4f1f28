"""The pod, which a Deployment and an InferenceService share."""

from torchcrate.builder import cache
from torchcrate.builder.image.metadata import GRPC_PORT, PORT, USER_ID
from torchcrate.builder.kubernetes.names import REVISION_LABEL, labels
from torchcrate.builder.kubernetes.resources import GPU, resources
from torchcrate.builder.kubernetes.workload import Object, Workload

# Routing lags a pod's termination, so the pod serves on for a moment before it gets SIGTERM.
_PAUSE_SECONDS = 5
# Holds that pause and the server's drain, which ends at TORCHCRATE_DRAIN_TIMEOUT.
_GRACE_SECONDS = 60


def pod_template(workload: Workload) -> Object:
    spec = _spec(workload)
    annotations: dict[str, str] = {}
    if workload.weights_known:
        annotations["torchcrate.dev/weights"] = f"sha256:{workload.facts.weights.sha256}"
    if workload.settings.prometheus:
        annotations |= {
            "prometheus.io/scrape": "true",
            "prometheus.io/port": str(PORT),
            "prometheus.io/path": "/metrics",
        }
    revision = {REVISION_LABEL: cache.key_of(spec, annotations)[:12]}
    metadata = {"labels": labels(workload.name) | revision}
    if annotations:
        metadata["annotations"] = annotations
    return {"metadata": metadata, "spec": spec}


def _spec(workload: Workload) -> Object:
    settings = workload.settings
    spec: Object = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER_ID,
            "runAsGroup": USER_ID,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    if workload.gpus:
        spec["tolerations"] = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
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
    kserve = workload.settings.kserve
    # KServe routes to the first, and gives its Service the others under their own numbers.
    ports = {"http": PORT, **({"grpc": GRPC_PORT} if workload.settings.grpc else {})}
    return {
        "name": "kserve-container" if kserve else "server",
        "image": str(workload.image),
        "ports": [{"name": name, "containerPort": port, "protocol": "TCP"} for name, port in ports.items()],
        "env": _environment(workload),
        "resources": resources(workload),
        # Ten minutes to load, warm up and pass the self-check.
        "startupProbe": _probe("/health/ready", period=2, failures=300),
        "readinessProbe": _probe("/health/ready", period=5, failures=3),
        "livenessProbe": _probe("/health/live", period=10, failures=6),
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
    if workload.facts.device == "gpu" and not workload.gpus:
        # Otherwise NVIDIA's runtime shows all of a node's GPUs to a pod that asked for none.
        variables.append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
    if settings.token_secret:
        name, _, key = settings.token_secret.partition(":")
        source = {"secretKeyRef": {"name": name, "key": key or "token"}}
        variables.append({"name": "TORCHCRATE_TOKEN", "valueFrom": source})
    if settings.grpc:
        variables.append({"name": "TORCHCRATE_GRPC_PORT", "value": str(GRPC_PORT)})
    if settings.kserve:
        variables.append({"name": "PROTOCOL", "value": "v2"})
        # KServe's clients call the model by the object's name, which may differ from the model's.
        variables.append({"name": "TORCHCRATE_SERVED_NAME", "value": workload.name})
    return variables


def _probe(path: str, *, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": PORT},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }
