"""The image as plain data, before anything is built."""

import re
from dataclasses import dataclass

from torchcrate import NO_TELEMETRY, __version__
from torchcrate.builder.image import layer_contents, metadata
from torchcrate.builder.image.base.selection import Choice
from torchcrate.builder.image.wheels.cuda import TorchBuild
from torchcrate.builder.settings.fields import size_text
from torchcrate.serving.folder import ModelFolder

_OCI = "org.opencontainers.image."


@dataclass(frozen=True)
class Plan:
    """These fields are the template's variables."""

    base: str
    install_python: bool
    layers: tuple[str, ...]
    environment: dict[str, str]
    labels: dict[str, str]
    model: metadata.ModelFacts
    user: str = f"{metadata.USER_ID}:{metadata.USER_ID}"
    port: int = metadata.PORT


def make_plan(
    folder: ModelFolder, base: Choice, install_python: bool, build: TorchBuild, grpc: bool = True
) -> Plan:
    info = folder.info
    model = metadata.ModelFacts.of(folder)
    environment = {
        "PYTHONPATH": f"/{layer_contents.LIBRARY}",
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        # Any UID may run the image, and libraries ask for its name and home.
        "USER": "torchcrate",
        "HOME": "/tmp",
        # Also for a command that imports these libraries without torchcrate.
        **NO_TELEMETRY,
    }
    if info.device == "gpu":
        # GKE mounts the driver here. NVIDIA_VISIBLE_DEVICES stays unset: "all" would show a pod every GPU.
        environment["LD_LIBRARY_PATH"] = "/usr/local/nvidia/lib:/usr/local/nvidia/lib64"
        environment["NVIDIA_DRIVER_CAPABILITIES"] = "compute,utility"
    labels = {
        f"{_OCI}title": info.name,
        f"{_OCI}description": f"{info.name} ({info.task}) at {size_text(info.recipe.size)} pixels, "
        f"batch {info.batch_size}, {info.precision}, for {info.device}",
        f"{_OCI}version": info.weights.sha256[:12],
        f"{_OCI}base.name": base.name,
        f"{_OCI}base.digest": base.digest,
        metadata.BASE_LABEL: base.origin,
        metadata.VERSION_LABEL: __version__,
        metadata.CUDA_LABEL: build.cuda,
        metadata.DRIVER_LABEL: build.minimum_driver,
        metadata.GPUS_LABEL: build.gpus,
        metadata.GRPC_LABEL: grpc and "1",
        metadata.MODEL_LABEL: model.to_label(),
    }
    # No Dockerfile can spell a line break inside a value.
    printable = {name: re.sub(r"[\x00-\x1f\x7f]", " ", str(value)) for name, value in labels.items() if value}
    return Plan(
        base.reference, install_python, layer_contents.layer_names(info), environment, printable, model
    )
