"""Which NVIDIA drivers and GPUs an image runs on, and which CUDA would run on others."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Self

from torchcrate.builder.image import metadata

_TABLE = json.loads(Path(__file__).with_name("cuda.json").read_bytes())
# The table has one row for each CUDA, and these builds of torch also run on Volta.
_WITH_VOLTA = {("2.9", "12.8"), ("2.10", "12.8")}
# A later GPU may run a build's PTX, so it is not known to fail.
_NEWEST_GENERATION = 12


@dataclass(frozen=True)
class Gpu:
    """None stands for what is not known."""

    driver: int | None  # the major version, such as 580
    capability: int | None  # such as 86 for 8.6


@dataclass(frozen=True)
class CudaNeeds:
    cuda: str
    driver: int
    gpus: str  # such as "Turing to Blackwell (sm 75-120)"; empty if not known
    torch: str = ""  # the version, if that is the runtime

    @classmethod
    def from_labels(cls, labels: Mapping[str, str], torch: str) -> Self | None:
        cuda, driver = labels.get(metadata.CUDA_LABEL), labels.get(metadata.DRIVER_LABEL, "")
        known = cuda and driver.isdecimal()
        return cls(str(cuda), int(driver), labels.get(metadata.GPUS_LABEL, ""), torch) if known else None

    def problem(self, gpu: Gpu) -> str | None:
        if gpu.capability and not self._has_code_for(gpu.capability):
            return f"the image has no code for its architecture (sm {gpu.capability})"
        if gpu.driver and gpu.driver < self.driver:
            return f"its driver is older than {self.driver}"
        return None

    def _has_code_for(self, capability: int) -> bool:
        if not (listed := re.search(r"\(sm ([0-9, -]+)\)", self.gpus)):
            return True
        ranges = [(int(low), int(high or low)) for low, high in re.findall(r"(\d+)(?:-(\d+))?", listed[1])]
        if (_series(self.torch), self.cuda) in _WITH_VOLTA:
            ranges.append((70, 70))
        # Code for one capability also runs on the later ones of its generation.
        generation = min(capability // 10, _NEWEST_GENERATION)
        return any(low <= capability and generation <= high // 10 for low, high in ranges)


def _series(torch: str) -> str:
    return ".".join(torch.split(".")[:2])


def cuda_for(gpus: Sequence[Gpu]) -> str | None:
    """A CUDA of the installed torch that runs on all of them: its default, or else the newest."""
    torch = version("torch")
    if not (known := _TABLE["torch"].get(_series(torch))):
        return None
    for cuda in (known["default"], *reversed(known["variants"])):
        needs = CudaNeeds(cuda, _TABLE["cuda"][cuda]["driver"], _TABLE["cuda"][cuda]["gpus"], torch)
        if not any(map(needs.problem, gpus)):
            return str(cuda)
    return None
