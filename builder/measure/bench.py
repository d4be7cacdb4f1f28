"""One model, eager and in each format and runtime, timed on the same input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torchcrate.builder import progress, worker
from torchcrate.builder.errors import TorchcrateError
from torchcrate.builder.export import quantise
from torchcrate.builder.measure import axes
from torchcrate.builder.measure.axes import in_format
from torchcrate.builder.measure.running import Measurement, Subject
from torchcrate.builder.measure.timing import Effort, Timing
from torchcrate.builder.settings import Settings
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.workflows import report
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
    """`changes` are the settings of the fastest variant that an image can serve, and `command` builds it."""

    artifact: str
    method: str
    model: str
    image_size: str
    batch_size: int
    precision: str
    threads: int
    results: list[Result]
    left_out: dict[str, str]
    changes: dict[str, str]
    command: str | None


def time_in_worker(subjects: Mapping[str, Subject], effort: Effort) -> dict[str, Measurement]:
    """Warm them all in one worker, and time them in turns."""
    timed: dict[str, Measurement] = worker.call(f"{RUNNING}:time_together", subjects, effort)
    return timed


def bench(
    settings: Settings, formats: Sequence[str], repeats: int | None = None, asked: Sequence[str] = ()
) -> Bench:
    """A failure in the first format is raised, as it is most likely the model's; later ones are reported.

    `asked` limits the runtimes.
    """
    revisions = pinned_revisions(settings.output.lock_file)
    formats = axes.computing_in(settings.model.precision, formats)
    kinds = [(format, runtime) for format in formats for runtime in axes.runtimes_of(format, asked)]
    base = in_format(settings, formats[0], runtime=kinds[0][1])
    first = ungated_export(base).folder
    subjects, served, left_out = _saved(settings, kinds, first)
    eager = quantise.unquantised(base.model)
    subjects = {"eager": Subject(first, eager=eager, revisions=dict(revisions)), **subjects}
    if eager.precision != base.model.precision:  # a quantised folder stores its own outputs, not eager's
        plain = ungated_export(replace(base, model=eager)).folder
        subjects = {name: replace(subject, reference=plain) for name, subject in subjects.items()}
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
    timed = time_in_worker({name: subjects[name] for name in memory}, effort)
    results = [
        Result(
            name, each.device, each.timing, *memory[name], each.error if math.isfinite(each.error) else None
        )
        for name, each in timed.items()
    ]
    info = first.info
    if info.device == "gpu" and results[0].device == "cpu":
        progress.warn("No GPU can be used here. These are the CPU's times, and say nothing about a GPU.")
    facts = (info.name, size_text(info.recipe.size), info.batch_size, info.precision, cpus.available())
    best = min(served.keys() & timed, key=lambda name: timed[name].timing.median_ms, default=None)
    changes = axes.to_type(settings, served[best], "batch_size", "precision", "format") if best else {}
    command = report.make_command("image", report.typed_values(settings, **changes)) if best else None
    return Bench(str(first.model_file), info.method, *facts, results, left_out, changes, command)


def _saved(
    settings: Settings, kinds: Sequence[tuple[str, str | None]], first: ModelFolder
) -> tuple[dict[str, Subject], dict[str, Settings], dict[str, str]]:
    """Each file as it is and as the server runs it; the latter's settings; and why the rest cannot be had."""
    subjects: dict[str, Subject] = {}
    served: dict[str, Settings] = {}
    left_out: dict[str, str] = {}

    def export(name: str, wanted: Settings) -> ModelFolder | None:
        try:
            return ungated_export(wanted).folder
        except TorchcrateError as error:
            left_out[name] = " ".join(error.problem.split())
            return None

    for format, runtime in kinds:
        title, chosen = axes.title(format, runtime), in_format(settings, format, runtime=runtime)
        folder = first if (format, runtime) == kinds[0] else export(title, chosen)
        if folder is None:
            continue
        if folder.info.method in _METHODS:
            for method, name in _METHODS.items():
                wanted = in_format(chosen, format, method=method)
                if made := folder if method == folder.info.method else export(name, wanted):
                    subjects[name] = Subject(made)
        else:
            subjects[title] = Subject(folder)
        if runtimes.for_format(format, folder.info.runtime).has_speed_ups:
            title += ", as served"
            subjects[title] = Subject(folder, ("default",))
        served[title] = chosen
    return subjects, served, left_out
