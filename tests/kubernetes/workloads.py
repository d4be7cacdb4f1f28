"""Workloads, their settings and their manifests, for the tests that need no model."""

from dataclasses import replace

import yaml

from torchcrate.builder.image.metadata import ModelFacts
from torchcrate.builder.kubernetes import manifests
from torchcrate.builder.kubernetes.workload import Workload
from torchcrate.builder.kubernetes.yaml_text import to_yaml
from torchcrate.builder.reference import Reference
from torchcrate.builder.settings.deploy import DeploySettings
from torchcrate.builder.settings.resolve import resolve
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.folder import Weights

IMAGE = Reference("registry.example.com", "team/resnet50", digest="sha256:" + "ab" * 32)
RESNET50 = ModelFacts(
    name="resnet50",
    file="resnet50_gpu_224_1.pt",
    file_size=102_000_000,
    format="torchscript",
    method="script",
    device="gpu",
    precision="fp32",
    batch_size=1,
    task="classification",
    recipe=Recipe((224, 224), (235, 235), "bicubic", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    weights=Weights("hf:timm/resnet50.a1_in1k", "cd" * 32),
    classes=1000,
    labels_key=None,
    tolerances={},
    versions={},
)
EVERY_OPTION = {
    "namespace": "vision",
    "replicas": 2,
    "max_replicas": 5,
    "max_surge": "25%",
    "rollout_deadline": "20m",
    "disruption_budget": True,
    "node_selector": "nvidia.com/gpu.product=NVIDIA-L4, spot=true",
    "runtime_class": "nvidia",
    "pull_secret": "login",
    "token_secret": "tokens:vision",
    "prometheus": True,
    "grpc": True,
    "cpu": "1.5",
    "memory": "6Gi",
}
# Each is a number, a truth value, a date or nothing to some YAML parser.
AMBIGUOUS = [
    *["y", "N", "yes", "No", "on", "OFF", "true", "False", "null", "Null", ""],
    *["1", "1.10", "010", "0o7", "0x1F", "0b1", "1e3", "1E-3", "1_000", "089", "2026-01-02"],
]


def workload(facts=None, name="resnet50", image=IMAGE, **settings):
    return Workload(name, image, replace(RESNET50, **facts or {}), DeploySettings(**settings))


def text(**settings):
    return to_yaml(manifests.objects(workload(**settings)))


def rendered(**settings):
    return {item["kind"]: item for item in yaml.safe_load_all(text(**settings))}


def pod(**settings):
    return rendered(**settings)["Deployment"]["spec"]["template"]["spec"]


def container(**settings):
    return pod(**settings)["containers"][0]


def mebibytes(quantity):
    return int(quantity.removesuffix("Mi"))


def read(flags=None, environment=None, file=None):
    return resolve(["deploy"], flags or {}, environment or {}, file)[0].deploy
