"""What an image's labels say about it, so that nobody needs its layers to know."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self

from torchcrate.builder import cache
from torchcrate.builder.errors import InputError
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.folder import Basis, ModelFolder, Precision, Target, Weights
from torchcrate.serving.server import memory

MODEL_LABEL = "dev.torchcrate.model"
VERSION_LABEL = "dev.torchcrate.version"
# Plain text, and only on images that hold CUDA.
CUDA_LABEL = "dev.torchcrate.cuda"
DRIVER_LABEL = "dev.torchcrate.minimum-driver"
GPUS_LABEL = "dev.torchcrate.gpu-generations"
# "pulled", "local" or "bootstrapped".
BASE_LABEL = "dev.torchcrate.base-origin"
# Only on images that hold gRPC's packages.
GRPC_LABEL = "dev.torchcrate.grpc"

PORT = 8080
USER_ID = 10001


def cuda_details(labels: Mapping[str, str]) -> dict[str, str | None]:
    names = {"cuda": CUDA_LABEL, "minimum_driver": DRIVER_LABEL, "gpu_generations": GPUS_LABEL}
    return {key: labels.get(label) for key, label in names.items()}


@dataclass(frozen=True)
class ModelFacts:
    name: str
    file: str
    file_size: int
    format: str
    method: str
    device: Target
    precision: Precision
    batch_size: int
    task: str
    recipe: Recipe
    weights: Weights
    classes: int | None
    labels_key: str | None  # changes with any class name or their order
    tolerances: dict[str, float]
    versions: dict[str, str]
    output_bytes: int | None = None  # of one picture; 0.1.0 did not record it
    runtime: str | None = None  # None for the format's usual one
    provenance: dict[str, Basis] | None = None  # 0.1.0 did not record it
    library: str | None = None

    @classmethod
    def of(cls, folder: ModelFolder) -> Self:
        info = folder.info
        shared = {name: value for name, value in vars(info).items() if name in cls.__dataclass_fields__}
        return cls(
            **shared,
            file_size=folder.model_file.stat().st_size,
            classes=len(info.labels) if info.labels else None,
            labels_key=cache.key_of(info.labels) if info.labels else None,
            output_bytes=memory.output_bytes(info),
        )

    def to_label(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"), sort_keys=True)

    @classmethod
    def from_labels(cls, labels: Mapping[str, str], image: str) -> Self:
        try:
            data = {k: v for k, v in json.loads(labels[MODEL_LABEL]).items() if k in cls.__dataclass_fields__}
            data.update(recipe=Recipe.from_json(data["recipe"]), weights=Weights(**data["weights"]))
            return cls(**data)
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"{image} was not built by torchcrate: it has no readable {MODEL_LABEL} label.",
                "Name an image that `torchcrate image` built.",
            ) from error
