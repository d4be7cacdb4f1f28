"""The Runtime protocol, and the loaded Model that a runtime gives."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from torchcrate.serving.folder import ModelFolder

if TYPE_CHECKING:
    from torchcrate.serving.outputs import Batch, Row

DEVICE_NORMALISE = "device-normalise"  # the speed-up with which a model takes uint8 pixels too


class Model(Protocol):
    """A loaded model. One thread calls it at a time. The defaults suit a plain model on the CPU."""

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda"."""

    @property
    def device_name(self) -> str:
        """For people: "cpu", or the GPU's product name."""

    def run(self, batch: "Batch") -> list["Row"]:
        """Give one row per picture; floats come back as float32."""

    def exact(self) -> AbstractContextManager[None]:
        """Turn off arithmetic that trades accuracy for speed (TF32), for a check."""
        return nullcontext()

    def speed_ups(self) -> list["SpeedUp"]:
        """What may make this model faster on its device, in the order to try."""
        return []

    def healthy(self) -> bool:
        """False once the device is lost for good."""
        return True


@dataclass(frozen=True)
class SpeedUp:
    """`apply` returns a new model and leaves the given one usable, in case the new one fails its check."""

    name: str
    apply: Callable[[Model], Model]
    default: bool = True


@dataclass(frozen=True)
class GpuBuild:
    """The wheels that take the place of a runtime's `packages` in a gpu image. The builder lacks them."""

    packages: Mapping[str, str]  # each with the versions for which the other fields hold
    cuda: str
    architectures: tuple[int, ...]  # the compute capabilities that it has kernels for, such as 86
    gpus: str  # the same, for people
    base_memory: int


class Runtime(Protocol):
    """The builder reads these descriptors too, so a runtime imports NumPy and its library only in use."""

    title: str
    formats: Mapping[str, str]  # each with its `platform` in the Open Inference Protocol
    packages: tuple[str, ...]  # the wheels that an image needs
    base_memory: int  # bytes of a server before it loads a model
    devices: tuple[str, ...] = ("cpu",)  # those that `packages` compute on; for "gpu" they bring CUDA
    precisions: tuple[str, ...] = ("fp32",)
    large_packages: tuple[str, ...] = ()  # each gets an image layer of its own
    has_speed_ups: bool = False
    gpu_build: GpuBuild | None = None

    def build_for(self, target: str) -> GpuBuild | None:
        """None where an image for `target`, gpu or cpu, holds `packages`."""
        return self.gpu_build if target == "gpu" else None

    def link_cuda(self) -> None:
        """Open, with no need of a GPU, the CUDA libraries that `load` does not. Raises ServingError."""
        return

    def gpu_problem(self) -> str | None:
        """Why it cannot compute on a GPU here, or None if it can."""
        return f"{self.title} runs on the CPU only"

    def load(self, folder: ModelFolder, device: str, threads: int | None) -> Model:
        """`device` is "cpu" or "cuda"."""
