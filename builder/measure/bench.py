"""One model, eager and in each format, timed on the same input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchcrate.builder import progress, worker
from torchcrate.builder.errors import TorchcrateError
from torchcrate.builder.measure.axes import in_format
from torchcrate.builder.measure.running import Lap, Subject
from torchcrate.builder.measure.timing import Effort, Timing
from torchcrate.builder.settings import Settings
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.workflows.export import pinned_revisions, ungated_export
from torchcrate.serving import cpus, runtimes
from torchcrate.serving.errors import ServingError
from torchcrate.serving.folder import ModelFolder

RUNNING = "torchcrate.builder.measure.running"
_DEFAULT_EFFORT = Effort(runs=20, seconds=1.0)
_METHODS = {"trace": "traced", "script": "scripted"}


@dataclass(frozen=True)
class Result:
    """Memory is in bytes. `difference` is None where the outputs cannot be compared with eager's."""

    variant: str
    device: str
    timing: Timing
    memory: int
    gpu_memory: int | None
    difference: float | None


@dataclass(frozen=True)
class Bench:
    artifact: str
    method: str
    model: str
    image_size: str
    batch_size: int
    precision: str
    threads: int
    results: list[Result]
    left_out: dict[str, str]


def race(subjects: Mapping[str, Subject], effort: Effort) -> dict[str, Lap]:
    """Warm them all in one worker, and time them in turns."""
    laps: dict[str, Lap] = worker.call(f"{RUNNING}:race", subjects, effort)
    return laps


def bench(settings: Settings, formats: Sequence[str], repeats: int | None = None) -> Bench:
    """A failure in the first format is raised, as it is most likely the model's; later ones are reported."""
    revisions = pinned_revisions(settings.output.lock_file)
    base = in_format(settings, formats[0])
    first = ungated_export(base).folder
    subjects, left_out = _saved(settings, formats, first)
    subjects = {"eager": Subject(first, eager=base.model, revisions=dict(revisions)), **subjects}
    memory: dict[str, tuple[int, int | None]] = {}
    for name, subject in subjects.items():
        try:
            with progress.step(f"Measuring memory: {name}"):
                memory[name] = worker.call(f"{RUNNING}:peak_memory", subject)
        except (TorchcrateError, ServingError) as error:
            if subject.eager:
                raise
            left_out[name] = str(error)
    effort = Effort(repeats) if repeats else _DEFAULT_EFFORT
    laps = race({name: subjects[name] for name in memory}, effort)
    results = [
        Result(name, lap.device, lap.timing, *memory[name], lap.error if math.isfinite(lap.error) else None)
        for name, lap in laps.items()
    ]
    info = first.info
    if info.device == "gpu" and results[0].device == "cpu":
        progress.warn("No GPU can be used here. These are the CPU's times, and say nothing about a GPU.")
    facts = (info.name, size_text(info.recipe.size), info.batch_size, info.precision, cpus.available())
    return Bench(str(first.model_file), info.method, *facts, results, left_out)


def _saved(
    settings: Settings, formats: Sequence[str], first: ModelFolder
) -> tuple[dict[str, Subject], dict[str, str]]:
    """Each file as it is, and each format as the server runs it; and why the rest cannot be had."""
    subjects: dict[str, Subject] = {}
    left_out: dict[str, str] = {}

    def export(name: str, wanted: Settings) -> ModelFolder | None:
        try:
            return ungated_export(wanted).folder
        except TorchcrateError as error:
            left_out[name] = " ".join(error.problem.split())
            return None

    for format in formats:
        folder = first if format == first.info.format else export(format, in_format(settings, format))
        if folder is None:
            continue
        if folder.info.method in _METHODS:
            for method, name in _METHODS.items():
                wanted = in_format(settings, format, method=method)
                if made := folder if method == folder.info.method else export(name, wanted):
                    subjects[name] = Subject(made)
        else:
            subjects[format] = Subject(folder)
        if runtimes.for_format(format, folder.info.runtime).has_speed_ups:
            subjects[f"{format}, as served"] = Subject(folder, ("default",))
    return subjects, left_out
