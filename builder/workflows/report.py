"""What a run tells: the object behind --json and `report.json`, and the command to run next."""

import os
import shlex
from dataclasses import asdict
from typing import Any

from torchcrate.builder.export import out_dir
from torchcrate.builder.export.types import Export
from torchcrate.builder.image import metadata
from torchcrate.builder.image.types import Image
from torchcrate.builder.process import redact
from torchcrate.builder.settings import Settings
from torchcrate.builder.settings.fields import is_on
from torchcrate.builder.settings.resolve import GROUPS, fields_of

# They decide how one run goes, not what it makes.
_NOT_REPEATED = ("REFRESH", "REPLACE")


def details(settings: Settings, export: Export, image: Image | None = None) -> dict[str, Any]:
    info = export.folder.info
    told: dict[str, Any] = {
        "artifact": str(out_dir.artifact_path(settings.output.out_dir, export)),
        **asdict(metadata.ModelFacts.of(export.folder)),
        "method": info.method,
        "verification": export.report,
    }
    if image:
        told |= {
            "image": str(image.reference),
            "image_id": image.id,
            "size": image.size,
            "builder": "direct" if image.content else "docker",
            "smoke": asdict(image.smoke),
            "cuda": image.labels.get(metadata.CUDA_LABEL),
            "minimum_driver": image.labels.get(metadata.DRIVER_LABEL),
            "gpu_generations": image.labels.get(metadata.GPUS_LABEL),
            "base": {key: value for key, value in vars(image.base).items() if key != "packages"},
            "layers": [
                {"name": layer.name, "diff_id": layer.diff_id, "size": layer.size}
                for layer in (image.content.layers if image.content else ())
            ],
            "wheels": [asdict(wheel) for wheel in image.wheels],
        }
    return told


def next_command(target: str, settings: Settings, **more: str) -> str:
    """The command as this user types them, with each setting that is not in the default file."""
    values = dict(item.split("=", 1) for item in settings.typed) | {k.upper(): v for k, v in more.items()}
    values = {name: redact(value) for name, value in values.items() if name not in _NOT_REPEATED}
    if (arguments := os.environ.get("TORCHCRATE_MAKE_ARGUMENTS")) is not None:
        if "TORCHCRATE_CACHE" in arguments.split():
            values["TORCHCRATE_CACHE"] = os.environ["TORCHCRATE_CACHE"]
        return " ".join(["make", target, *(f"{name}={shlex.quote(value)}" for name, value in values.items())])
    words = ["torchcrate", target]
    switches = [key for group in GROUPS for key, info in fields_of(group).items() if info.annotation is bool]
    for name, value in values.items():
        flag = name.lower().replace("_", "-")
        if name.lower() in switches:
            words.append(f"--{flag}" if is_on(value) else f"--no-{flag}")
        else:
            words.append(f"--{flag} {shlex.quote(value)}")
    return " ".join(words)
