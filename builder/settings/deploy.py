"""Settings for Kubernetes."""

import json
import os
import re
from dataclasses import replace
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from torchcrate.builder.settings import server_env as variables
from torchcrate.builder.settings.fields import PREFIXED, ExistingFile, Group, Line, Switch, matching, whole
from torchcrate.builder.settings.image import ImageName
from torchcrate.serving.server.config import Config

GPU = "nvidia.com/gpu"
GRPC_PORT = 8081

_DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
_SUBDOMAIN = r"(?![^/:]{254})[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*"
_LABEL_WORD = r"[A-Za-z0-9](?:[-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"
_SECRET_KEY = rf"{_SUBDOMAIN}(?::(?!\.\.|\.$)[-._A-Za-z0-9]{{1,253}})?"
_CORES = r"(?=.*[1-9])(?:[0-9]{1,4}(?:\.[0-9]{1,3})?|[0-9]{1,7}m)"
_MEMORY = r"(?=.*[1-9])[0-9]{1,7}(?:\.[0-9]{1,3})?[MGT]i?"
_EXTENDED_RESOURCE = rf"(?![^/]*kubernetes\.io/)(?=[^/]*\.){_SUBDOMAIN}/{_LABEL_WORD}"
_MAX_REPLICAS = 10_000
# An autoscaler does nothing until its metric is this many times the target.
_AUTOSCALER_TOLERANCE = 1.1


def _selector(value: object) -> tuple[tuple[str, str], ...]:
    remedy = "Give node labels as key=value[,key=value], such as nvidia.com/gpu.product=NVIDIA-L4."
    if isinstance(value, str) and value.startswith("{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(remedy) from None
    if isinstance(value, dict):
        if not all(isinstance(word, str) for pair in value.items() for word in pair):
            raise ValueError('Put each label\'s value in quotes, such as spot: "true".')
        value = [f"{key}={text}" for key, text in value.items()]
    items = value if isinstance(value, list | tuple) else str(value).strip(", ").split(",")
    labels: dict[str, str] = {}
    for item in items:
        pair = rf"\s*((?:{_SUBDOMAIN}/)?{_LABEL_WORD})\s*=\s*({_LABEL_WORD}|)\s*"
        if not (match := re.fullmatch(pair, str(item))):
            raise ValueError(remedy)
        if labels.setdefault(match[1], match[2]) != match[2]:
            raise ValueError(f"No node has two values for {match[1]}. Give one.")
    return tuple(sorted(labels.items()))


def _seconds(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,6})([smh]?)", str(value).strip())
    seconds = int(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1) if match else 0
    if not 1 <= seconds <= 86_400:
        raise ValueError("Give a time from a second to a day, such as 600, 90s or 20m.")
    return seconds


def _surge(value: object) -> int | str:
    match = re.fullmatch(r"([0-9]{1,4})(%?)", str(value).strip())
    if not match or (match[2] and int(match[1]) > 100):
        raise ValueError("Give a number of pods, such as 1, or a share of them, such as 25%.")
    number = int(match[1])
    return f"{number}%" if match[2] and number else number


def _paths(value: object) -> object:
    if isinstance(value, str) and not os.path.isfile(value):  # noqa: PTH113 (takes a name of any length)
        return [part.strip() for part in value.split(",") if part.strip()] or [value]
    return value if isinstance(value, list | tuple) else [value]


Namespace = Annotated[str, matching(_DNS_LABEL, "Give up to 63 lower-case letters, digits and inner '-'.")]
ObjectName = Annotated[
    str, matching(_SUBDOMAIN, "Give the object's name: lower-case letters, digits, and inner '-' or '.'.")
]
SecretKey = Annotated[
    str, matching(_SECRET_KEY, "Give the name of a Secret in the cluster, or NAME:KEY; not the token itself.")
]
GpuResource = Annotated[
    str, matching(_EXTENDED_RESOURCE, "Give it as the nodes list it, such as nvidia.com/mig-1g.10gb.")
]
Cores = Annotated[str, matching(_CORES, "Give cores, such as 2, 0.5 or 500m.")]
Memory = Annotated[str, matching(_MEMORY, "Give a size with its unit, such as 512Mi or 4Gi.")]


class DeploySettings(Group):
    image: ImageName | None = Field(
        None, description="An existing image: none is built or pushed.", json_schema_extra=PREFIXED
    )
    kube_context: Line | None = Field(None, description="The kubeconfig context; by default the current one.")
    namespace: Namespace | None = Field(None, description="By default the context's.")
    replicas: Annotated[int, whole(1, _MAX_REPLICAS)] = Field(
        1, description="How many pods; with an autoscaler, the fewest."
    )
    gpus: Annotated[int, whole(0, 64)] | None = Field(
        None, description="GPUs per pod; by default 1 for a gpu image. 0 runs it on the CPU."
    )
    gpu_resource: GpuResource = Field(
        GPU,
        description="What the nodes call a GPU, such as nvidia.com/mig-1g.10gb or nvidia.com/gpu.shared.",
        json_schema_extra=PREFIXED,
    )
    cpu: Cores | None = Field(
        None, description="Cores per pod, as both request and limit.", json_schema_extra=PREFIXED
    )
    memory: Memory | None = Field(
        None,
        description="Memory per pod, as both request and limit; by default estimated from the model.",
        json_schema_extra=PREFIXED,
    )
    max_surge: Annotated[int | str, BeforeValidator(_surge)] | None = Field(
        None, description="Extra pods during a rollout, such as 1 or 25%; by default 0 with GPUs, else 1."
    )
    rollout_deadline: Annotated[int, BeforeValidator(_seconds)] = Field(
        900, description="Seconds (or 20m) that a rollout may go without another pod turning ready."
    )
    rollback: Switch = Field(
        True,
        description="Restore the previous version when a rollout fails; on by default.",
        json_schema_extra=PREFIXED,
    )
    max_replicas: Annotated[int, whole(1, _MAX_REPLICAS)] | None = Field(
        None, description="Add an autoscaler, from REPLICAS up to this many pods."
    )
    autoscale_cpu: Annotated[int, whole(1, 1000)] = Field(
        80, description="The autoscaler's target, in percent of the CPU request."
    )
    autoscale_queue: Annotated[int, whole(1, 100_000)] | None = Field(
        None,
        description="Scale on this many queued pictures per pod, instead of on CPU use.",
        json_schema_extra=PREFIXED,
    )
    disruption_budget: Switch = Field(False, description="Let node drains take only one pod at a time.")
    node_selector: Annotated[tuple[tuple[str, str], ...], BeforeValidator(_selector)] = Field(
        (), description="Labels that a node must have, as key=value[,key=value]."
    )
    runtime_class: ObjectName | None = Field(
        None, description="Such as nvidia, where that is not the nodes' default runtime."
    )
    # CI jobs keep real secrets under these two names, and settings are echoed.
    pull_secret: ObjectName | None = Field(
        None, description="The Secret with the registry's login.", json_schema_extra=PREFIXED
    )
    token_secret: SecretKey | None = Field(
        None,
        description="The Secret with the server's bearer token, as NAME or NAME:KEY (by default `token`).",
        json_schema_extra=PREFIXED,
    )
    prometheus: Switch = Field(
        False, description="Annotate the pods for Prometheus to scrape.", json_schema_extra=PREFIXED
    )
    grpc: Switch = Field(False, description="Serve gRPC too, on port 8081.", json_schema_extra=PREFIXED)
    kserve: Switch = Field(False, description="A KServe InferenceService instead of Deployment and Service.")
    kserve_public: Switch = Field(
        False,
        description="Let KServe route to the model from outside the cluster.",
        json_schema_extra=PREFIXED,
    )
    server_env: Annotated[variables.Variables, BeforeValidator(variables.parse)] = Field(
        (), description="The server's variables, as KEY=VALUE[,KEY=VALUE].", json_schema_extra=PREFIXED
    )
    kube_patch: Annotated[tuple[ExistingFile, ...], BeforeValidator(_paths)] = Field(
        (),
        description="Files of patches to the manifests, and of objects to add, with commas between them.",
        json_schema_extra=PREFIXED,
    )

    @property
    def server(self) -> Config:
        """The settings that the pod's server will read."""
        config = Config.read(dict(self.server_env))
        return replace(config, grpc_port=config.grpc_port or GRPC_PORT) if self.grpc else config

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_replicas is not None and self.max_replicas < self.replicas:
            raise ValueError(f"MAX_REPLICAS={self.max_replicas} is below REPLICAS={self.replicas}. Raise it.")
        if self.kserve_public and not self.kserve:
            raise ValueError("KSERVE_PUBLIC has no use without KSERVE=1. Set that too, or leave it out.")
        self._check_server_env()
        if self.autoscale_queue:
            self._check_autoscale_queue(self.autoscale_queue)
        return self

    def _check_server_env(self) -> None:
        server = self.server
        if server.grpc_port and not self.grpc:
            raise ValueError(
                "SERVER_ENV sets TORCHCRATE_GRPC_PORT, which has no use without GRPC=1. Set that too."
            )
        if server.port == server.grpc_port:
            raise ValueError(f"SERVER_ENV leaves HTTP and gRPC on the same port, {server.port}. Move one.")
        for name in ("TORCHCRATE_SERVED_NAME", "PROTOCOL"):
            if self.kserve and name in dict(self.server_env):
                raise ValueError(f"KSERVE=1 sets {name} as KServe needs it. Leave it out of SERVER_ENV.")

    def _check_autoscale_queue(self, target: int) -> None:
        if not self.max_replicas:
            raise ValueError(
                "AUTOSCALE_QUEUE has no use without MAX_REPLICAS. Set that too, or leave it out."
            )
        if self.kserve:
            raise ValueError(
                "KServe makes its own autoscaler, so AUTOSCALE_QUEUE does not work with KSERVE=1. "
                "Leave one out, or set the predictor's `autoScaling` with KUBE_PATCH."
            )
        if target * _AUTOSCALER_TOLERANCE >= self.server.max_queue:
            raise ValueError(
                f"AUTOSCALE_QUEUE={target} would never add a pod, since a pod's queue holds only "
                f"{self.server.max_queue}. Lower it, or raise TORCHCRATE_MAX_QUEUE in SERVER_ENV."
            )
