"""The batch size, precision, format and runtime with the most images per second under a latency limit."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from torchcrate.builder import progress, worker
from torchcrate.builder.errors import StepError, TorchcrateError
from torchcrate.builder.export import out_dir, quantise
from torchcrate.builder.export.types import Export
from torchcrate.builder.measure import axes, tune_output
from torchcrate.builder.measure.bench import RUNNING
from torchcrate.builder.measure.running import OUT_OF_MEMORY, is_out_of_memory
from torchcrate.builder.measure.timing import Effort, Timing
from torchcrate.builder.settings import Settings
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.workflows import report
from torchcrate.builder.workflows.export import check_out_dir, inputs_of, publish_export, ungated_export
from torchcrate.serving import runtimes
from torchcrate.serving.errors import ServingError
from torchcrate.serving.folder import ModelFolder

_DEFAULT_EFFORT = Effort(runs=5, seconds=1.0)


@dataclass(frozen=True)
class Space:
    """What to try. An empty axis gets the values that suit the device."""

    batch_sizes: tuple[int, ...] = ()
    precisions: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    runtimes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Trial:
    format: str
    precision: str
    batch_size: int
    timing: Timing | None = None
    dropped: str | None = None
    runtime: str | None = None  # None for the format's usual one

    @property
    def title(self) -> str:
        return axes.title(self.format, self.runtime)


@dataclass(frozen=True)
class Tuning:
    """`changes` are the settings of the `best` trial, and `command` builds its image."""

    model: str
    image_size: str
    device: str
    max_latency_ms: float
    trials: list[Trial]
    best: Trial | None = None
    changes: dict[str, str] = field(default_factory=dict)
    command: str | None = None
    artifact: str | None = None
    method: str | None = None


def tune(settings: Settings, space: Space, limit_ms: float, repeats: int | None = None) -> Tuning:
    check_out_dir(settings)

    def variant(format: str, runtime: str | None, precision: str, batch_size: int = 1) -> Settings:
        return axes.in_format(settings, format, runtime=runtime, precision=precision, batch_size=batch_size)

    # The plainest export. If this fails, the fault is the model's, and no sweep would help.
    first = min(space.formats or axes.formats_of(space.runtimes), key=axes.FORMATS.index)
    plainest = (first, axes.runtimes_of(first, space.runtimes)[0], "fp32")
    plain = _export(variant(*plainest))
    on_gpu = plain.report["device"] == "cuda"
    if plain.folder.info.device == "gpu" and not on_gpu:
        progress.warn("No GPU can be used here. This tunes for the CPU, and says nothing about a GPU.")
    effort = Effort(repeats) if repeats else _DEFAULT_EFFORT
    sizes = sorted(space.batch_sizes) or [2**power for power in range(8 if on_gpu else 5)]
    info = plain.folder.info
    tune_output.check(settings.output.out_dir, info.name, size_text(info.recipe.size), inputs_of(settings))
    # Any trial may win, and a refusal then would waste the sweep.
    kinds = list(_kinds(space, on_gpu, calibrated=settings.model.calibrate is not None))
    for kind, size in product(kinds, sizes):
        check_out_dir(axes.in_format(variant(*kind, size), kind[0], image_size=info.recipe.size))
    trials: list[Trial] = []
    for kind in kinds:
        format, runtime, precision = kind
        wanted = [Trial(format, precision, size, runtime=runtime) for size in sizes]
        try:
            folder = (plain if kind == plainest else _export(variant(*kind))).folder
        except TorchcrateError as error:
            trials += [replace(trial, dropped=_reason(error)) for trial in wanted]
        else:
            trials += _sweep(folder, wanted, limit_ms, effort)

    def verify(trial: Trial) -> Export:
        with progress.step(f"Verifying {trial.title}, {trial.precision}, batch {trial.batch_size}"):
            return publish_export(variant(trial.format, trial.runtime, trial.precision, trial.batch_size))

    trials, winner = choose(trials, limit_ms, verify)
    tuning = Tuning(info.name, size_text(info.recipe.size), plain.report["device_name"], limit_ms, trials)
    if winner is None:
        return tuning
    best, exported = winner
    if int8 := exported.report.get(quantise.PRECISION):
        progress.note("In int8, %s.", quantise.describe_agreement(int8))
    built = variant(best.format, best.runtime, best.precision, best.batch_size)
    changes = axes.to_type(settings, built, "batch_size", "precision", "format")
    return replace(
        tuning,
        best=best,
        changes=changes,
        command=report.make_command("image", report.typed_values(settings, **changes)),
        artifact=str(out_dir.artifact_path(settings.output.out_dir, exported)),
        method=exported.folder.info.method,
    )


def _export(settings: Settings) -> Export:
    """Only int8 trials are given CALIBRATE, or the others would report it as unused."""
    if settings.model.precision != quantise.PRECISION:
        settings = replace(settings, model=quantise.unquantised(settings.model))
    return ungated_export(settings)


def _kinds(space: Space, on_gpu: bool, calibrated: bool) -> Iterator[tuple[str, str | None, str]]:
    """Format, runtime and precision. Unless they are asked for, only what a runtime has on this device."""
    usual = ("fp32", "fp16", "bf16") if on_gpu else ("fp32", "bf16", *[quantise.PRECISION] * calibrated)
    for format in space.formats or axes.formats_of(space.runtimes):
        for name in axes.runtimes_of(format, space.runtimes):
            runtime = runtimes.for_format(format, name)
            if space.formats or space.runtimes or not on_gpu or "gpu" in runtime.devices:
                precisions = space.precisions or [each for each in usual if each in runtime.precisions]
                yield from ((format, name, precision) for precision in precisions)


def _sweep(folder: ModelFolder, wanted: Sequence[Trial], limit_ms: float, effort: Effort) -> list[Trial]:
    sizes = [trial.batch_size for trial in wanted]
    with tempfile.TemporaryDirectory(prefix="torchcrate-") as scratch:
        journal = Path(scratch, "journal")
        journal.touch()
        death: list[dict[str, Any]] = []
        try:
            worker.call(f"{RUNNING}:sweep", folder, sizes, limit_ms, effort, journal)
        except (TorchcrateError, ServingError) as error:
            death = [{"timing": None, "problem": _reason(error)}]
        lines = [*map(json.loads, journal.read_text().splitlines()), *death]
    tried = [
        replace(trial, timing=line["timing"] and Timing(**line["timing"]), dropped=line["problem"])
        for trial, line in zip(wanted, lines, strict=False)
    ]
    last = tried[-1]
    why = f"not tried: batch {last.batch_size} {'is too slow' if last.timing else 'failed'}"
    return [*tried, *(replace(trial, dropped=why) for trial in wanted[len(tried) :])]


def _reason(error: Exception) -> str:
    problem = error.problem if isinstance(error, TorchcrateError) else str(error)
    return OUT_OF_MEMORY if is_out_of_memory(error) else " ".join(problem.split())


def choose(
    trials: Sequence[Trial], limit_ms: float, verify: Callable[[Trial], Export]
) -> tuple[list[Trial], tuple[Trial, Export] | None]:
    """The trials with those that cannot win marked, and the fastest that passes a full export of its own."""
    marked = [
        replace(trial, dropped="over the latency limit")
        if trial.timing and trial.timing.p99_ms > limit_ms
        else trial
        for trial in trials
    ]
    rates = {i: t.timing.images_per_second for i, t in enumerate(marked) if t.timing and not t.dropped}
    for index in sorted(rates, key=lambda index: -rates[index]):
        try:
            return marked, (marked[index], verify(marked[index]))
        except StepError as error:
            marked[index] = replace(marked[index], dropped=_reason(error))
    return marked, None


def nothing_fits(tuning: Tuning) -> StepError:
    latencies = [trial.timing.p99_ms for trial in tuning.trials if trial.timing]
    if latencies and min(latencies) > tuning.max_latency_ms:
        return StepError(
            f"Nothing is within {tuning.max_latency_ms:g} ms: the lowest p99 is {min(latencies):.2f} ms.",
            "Raise MAX_LATENCY_MS (--max-latency-ms), or use a smaller IMAGE_SIZE or model.",
        )
    return StepError(
        "Every trial was dropped, each for the reason beside it.",
        "Try another BATCH_SIZE, PRECISION or FORMAT.",
    )
