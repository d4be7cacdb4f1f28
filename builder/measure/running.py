"""The worker's side of `bench` and `tune`.

NumPy and torch are imported late: after the server's thread settings, and torch not at all for ONNX.
"""

import json
import re
import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchcrate.builder import progress
from torchcrate.builder.measure import axes
from torchcrate.builder.measure.timing import WARM_UP_RUNS, Effort, Timing, interleave
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.serving import cpus, runtimes, tasks
from torchcrate.serving.errors import last_line
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.runtimes.base import Model

if TYPE_CHECKING:
    from torchcrate.serving.outputs import Batch

OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class Subject:
    """A saved model; with `eager`, the model that it was saved from. `speed_ups` are the server's."""

    folder: ModelFolder
    speed_ups: tuple[str, ...] = ()
    eager: ModelSettings | None = None
    revisions: Mapping[str, str] = field(default_factory=dict)
    reference: ModelFolder | None = None  # holds the eager model's outputs, if `folder` does not


@dataclass(frozen=True)
class Measurement:
    """`error` is the largest relative one against the fp32 eager model. `speed_ups` passed their check."""

    device: str
    timing: Timing
    error: float
    speed_ups: tuple[str, ...]


def peak_memory(subject: Subject) -> tuple[int, int | None]:
    """Bytes of this process and on the GPU, after loading and running nothing else."""
    cpus.limit_libraries(cpus.available())
    model, *_ = _warm(subject)
    on_gpu = None
    if model.device == "cuda":
        import torch

        on_gpu = torch.cuda.max_memory_reserved()
    try:  # Linux's ru_maxrss would start from the parent's peak
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024, on_gpu
    except (OSError, IndexError):
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, on_gpu


def time_together(subjects: Mapping[str, Subject], effort: Effort) -> dict[str, Measurement]:
    cpus.limit_libraries(cpus.available())
    from torchcrate.serving.checks import selfcheck

    with progress.step("Warming up"):
        warm = {name: _warm(subject) for name, subject in subjects.items()}
    with progress.step("Timing"):
        jobs = {name: partial(model.run, batch) for name, (model, batch, _) in warm.items()}
        seconds = interleave(jobs, effort, _synchroniser([model for model, *_ in warm.values()]))
    found = {}
    for name, (model, batch, speed_ups) in warm.items():
        folder = subjects[name].folder
        _, expected = selfcheck.read_proof(subjects[name].reference or folder)
        tolerance = folder.info.tolerances[model.device]
        gap = max(tasks.named(folder.info.task).compare(row, expected, tolerance) for row in model.run(batch))
        found[name] = Measurement(
            model.device_name, Timing.of(seconds[name], len(batch)), gap.error, speed_ups
        )
    return found


def sweep(folder: ModelFolder, sizes: Sequence[int], limit_ms: float, effort: Effort, journal: Path) -> None:
    """Check and time rising batch sizes as the server would run them, while a larger one could still do.

    Each is a line of `journal`, which outlives a process that is killed for its memory.
    """
    cpus.limit_libraries(cpus.available())
    from torchcrate.serving.checks import startup

    loaded = runtimes.load(folder, "auto", cpus.available())
    title = axes.title(folder.info.format, folder.info.runtime)
    for size in sizes:
        timing = problem = None
        with progress.step(f"Timing {title}, {folder.info.precision}, batch {size}"):
            try:
                model = startup.prove(loaded, folder, [size]).model
                jobs = {"": partial(model.run, _sample_batch(folder, size))}
                timing = Timing.of(interleave(jobs, effort, _synchroniser([model]))[""], size)
            except Exception as error:
                problem = OUT_OF_MEMORY if is_out_of_memory(error) else last_line(error)
        with journal.open("a") as file:
            file.write(json.dumps({"timing": timing and asdict(timing), "problem": problem}) + "\n")
        if problem == OUT_OF_MEMORY or (timing and timing.median_ms > limit_ms):
            return


def is_out_of_memory(error: Exception) -> bool:
    """In the words of CUDA, torch's CPU allocator, ONNX Runtime, NumPy and `worker.call`."""
    words = (
        r"out of memory|(can't|cannot|failed to|unable to) allocate|bad_alloc|enough memory|want of memory"
    )
    return isinstance(error, MemoryError) or re.search(words, str(error), re.IGNORECASE) is not None


def _synchroniser(models: Sequence[Model]) -> Callable[[], None]:
    if all(model.device == "cpu" for model in models):
        return lambda: None
    import torch

    return torch.cuda.synchronize


def _sample_batch(folder: ModelFolder, size: int) -> "Batch":
    from torchcrate.serving.checks import selfcheck

    sample, _ = selfcheck.read_proof(folder)
    return sample.array[None].repeat(size, axis=0)


def _warm(subject: Subject) -> tuple[Model, "Batch", tuple[str, ...]]:
    from torchcrate.serving.checks import startup

    folder, size = subject.folder, subject.folder.info.batch_size
    if subject.eager:
        model = _eager(subject.eager, subject.revisions)
    else:
        model = runtimes.load(folder, "auto", cpus.available())
    batch = _sample_batch(folder, size)
    if subject.speed_ups:
        proven = startup.prove(model, folder, [size], subject.speed_ups)
        return proven.model, batch, proven.speed_ups
    for _ in range(WARM_UP_RUNS):
        model.run(batch)
    return model, batch, ()


def _eager(settings: ModelSettings, revisions: Mapping[str, str]) -> Model:
    from torchcrate.builder.sources.loading import load
    from torchcrate.serving.runtimes.pytorch import Torch
    from torchcrate.serving.runtimes.pytorch.model import DTYPES, TorchModel

    loaded = load(settings, revisions)
    device, dtype = runtimes.choose_device(Torch(), "auto", settings.device), DTYPES[settings.precision]
    module: Any = loaded.module.to(device)
    if settings.precision != "fp32":
        module.to(dtype)
    return TorchModel(
        partial(module, **loaded.forward_args), device, tasks.named(loaded.task), dtype, loaded.takes_list
    )
