"""The values that building an image hands to the steps after it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torchcrate.builder.export.types import Export
from torchcrate.builder.reference import Reference


@dataclass(frozen=True)
class Layer:
    """An uncompressed tar in the cache. `diff_id` is `sha256:` and its hash."""

    name: str
    path: Path
    diff_id: str
    size: int


@dataclass(frozen=True)
class Content:
    """A whole image, without an engine: its configuration's exact bytes, and every layer, base first."""

    config: bytes
    layers: tuple[Layer, ...]


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str
    file: str
    sha256: str


@dataclass(frozen=True)
class SystemPackage:
    name: str
    version: str
    architecture: str


@dataclass(frozen=True)
class Base:
    """The template's `base` stage, as the engine holds it."""

    name: str  # what stands after FROM
    digest: str | None  # of the registry's manifest, where it was pulled
    origin: str  # "pulled", "local" or "bootstrapped"
    id: str
    python: str  # such as "3.11"
    distribution: str  # such as "debian-12"
    packages: tuple[SystemPackage, ...]


@dataclass(frozen=True)
class SmokeResult:
    passed: bool
    device: str  # "cpu" or "cuda": where it really ran
    device_name: str = ""
    error: float | None = None
    tolerance: float | None = None
    runs: int = 0
    libraries: int = 0  # CUDA libraries that resolved
    prediction: dict[str, Any] | None = None
    reason: str = ""  # why it failed
    no_gpu_reason: str = ""  # why a gpu image ran on the CPU
    speed_ups: str = ""  # those that passed the check, with commas between them

    @classmethod
    def from_json(cls, said: dict[str, Any]) -> Self:
        """The image may come from a later release, with more to say."""
        return cls(**{name: value for name, value in said.items() if name in cls.__dataclass_fields__})


@dataclass(frozen=True)
class Image:
    """A tagged image in the engine. It exists only once its smoke test has passed."""

    reference: Reference
    id: str
    size: int
    labels: dict[str, str]
    export: Export
    base: Base
    wheels: tuple[Wheel, ...]
    content: Content | None  # None where the engine built all of it
    smoke: SmokeResult
