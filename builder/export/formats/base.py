"""The Format protocol. Settings are checked without torch, so a format imports it inside its methods."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torchcrate.builder.export.job import Job


@dataclass(frozen=True)
class Written:
    """What a format knows about the file that it wrote."""

    requires: tuple[str, ...] = ()  # packages that it needs beyond its runtime's
    portable: str | None = None  # how it was shown to run on a GPU as well
    fixed_tf32: bool = False  # its kernels ignore the switch that turns TF32 off
    notes: tuple[str, ...] = ()


class Format(Protocol):
    suffix: str
    packages: tuple[str, ...] = ()  # needed to write it, beyond torch; the extra has the format's name
    method_choices: tuple[str, ...] = ()  # what METHOD may name
    keeps_unused_tensors: bool = True

    def methods(self, job: "Job") -> tuple[str, ...]:
        """The ways to write this model, in the order to try them."""
        return (job.settings.format,)

    def write(self, job: "Job", method: str, path: Path) -> Written:
        """Raises a TorchcrateError if the method does not suit the model."""

    def tensors(self, path: Path, model: Any) -> dict[str, Any]:
        """The saved parameters and buffers, from the file or from the model that its runtime loaded."""
        from torchcrate.builder.export.job import tensors_of

        return tensors_of(model.module)
