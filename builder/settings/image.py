"""Settings that decide what surrounds the model in the image, and what the image is called."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from torchcrate.builder import reference
from torchcrate.builder.settings.fields import (
    PREFIXED,
    AnyPath,
    ExistingFile,
    Group,
    Line,
    Switch,
    choice,
    matching,
)

PYTHONS = ("3.11", "3.12", "3.13")

ImageName = Annotated[str, BeforeValidator(lambda value: str(reference.Reference.parse(str(value).strip())))]
RegistryPrefix = Annotated[str, BeforeValidator(lambda value: reference.prefix(str(value).strip()))]
Tag = Annotated[
    str, matching(reference.TAG, "Give up to 128 letters, digits, '_', '.' and '-', not starting with . or -")
]
Platform = Annotated[
    str,
    choice("linux/amd64", "linux/arm64", amd64="linux/amd64", x86_64="linux/amd64", arm64="linux/arm64"),
]


class OutputSettings(Group):
    out_dir: AnyPath = Field(Path("out"), description="Where model folders and reports go.")
    lock_file: AnyPath = Field(
        Path("torchcrate.lock"),
        description="The pins that `torchcrate lock` wrote.",
        json_schema_extra=PREFIXED,
    )


@dataclass(frozen=True)
class BaseSpec:
    """The settings that choose the base."""

    base_image: str | None
    image_python: str | None
    platform: str

    @property
    def python_version(self) -> str:
        """This Python's version by default, so that the host and the image share their wheels."""
        return self.image_python or f"{sys.version_info.major}.{sys.version_info.minor}"

    @property
    def name(self) -> str:
        return self.base_image or f"python:{self.python_version}-slim"


class ImageSettings(Group):
    registry: RegistryPrefix | None = Field(None, description="Such as ghcr.io/team.")
    tag: Tag | None = Field(None, description="By default <device>-<size>-<batch>, such as gpu-224-1.")
    base_image: ImageName | None = Field(None, description="By default the official slim Python image.")
    image_python: Annotated[str, choice(*PYTHONS)] | None = Field(
        None, description="The base's Python version; by default the one that runs torchcrate."
    )
    template: ExistingFile | None = Field(None, description="Your own copy of Dockerfile.template.")
    platform: Platform = Field("linux/amd64", description="linux/amd64 or linux/arm64.")
    builder: Annotated[str, choice("auto", "docker")] = Field(
        "auto", description="docker hands the whole Dockerfile to the engine."
    )
    cuda: Annotated[str, matching(r"\d{2}\.\d|cu\d{3}", "Give a CUDA version such as 12.6.")] | None = Field(
        None,
        description="torch's CUDA variant, such as 12.6; by default the installed torch's.",
    )
    package_index: Line | None = Field(None, description="The index for wheels; by default pip's.")
    torch_index: Line | None = Field(
        None, description="A mirror of PyTorch's index, which holds the CPU and other CUDA variants."
    )
    require_gpu: Switch = Field(False, description="Fail unless the smoke test ran on a GPU.")
    refresh: Switch = Field(
        False,
        description="Choose the base and the wheels anew, rather than as before.",
        json_schema_extra=PREFIXED,
    )

    @property
    def base(self) -> BaseSpec:
        return BaseSpec(self.base_image, self.image_python, self.platform)
