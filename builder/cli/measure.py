"""`bench` and `tune`."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from torchcrate.builder import progress
from torchcrate.builder.cli import console
from torchcrate.builder.cli.matrix import for_each
from torchcrate.builder.cli.options import EXPORT, PrefixedOption, command
from torchcrate.builder.errors import StepError
from torchcrate.builder.export.cached import CAT
from torchcrate.builder.measure import axes, bench, load, tune, tune_output
from torchcrate.builder.measure.timing import Timing
from torchcrate.builder.settings import Settings
from torchcrate.builder.workflows import report


class _Positive(click.ParamType[float]):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = click.FLOAT.convert(value, param, ctx)
        if not 0 < number < math.inf:
            self.fail(f"{value} is not a number above zero.", param, ctx)
        return float(number)


_option = partial(click.option, cls=PrefixedOption, show_default=True)


def _repeats(default: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    text = "Timed runs of each; by default at least {}, and more of a fast model."
    return _option("--repeats", type=click.IntRange(1, 1_000_000), metavar="N", help=text.format(default))


@contextmanager
def _each_note_once() -> Iterator[None]:
    """Every export of a model repeats the notes about it."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        known = record.getMessage() in said
        said.add(record.getMessage())
        return not known or hasattr(record, "step")

    progress.log.addFilter(is_new)
    try:
        yield
    finally:
        progress.log.removeFilter(is_new)


@command("model", "output")
@_repeats(20)
@_option("--url", help="Measure the server at this address instead of MODEL.")
@_option("--clients", type=click.IntRange(1, 1024), default=8, help="With --url: requests in flight.")
@_option("--duration", type=_Positive(), default=10.0, help="With --url: seconds of load.")
@_option(
    "--picture",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="With --url: what to send; by default SAMPLE_IMAGE.",
)
def bench_command(
    variants: list[Settings],
    repeats: int | None,
    url: str | None,
    clients: int,
    duration: float,
    picture: Path | None,
    as_json: bool,
) -> None:
    """Time MODEL eager and in each format and runtime, or put load on a running server.

    FORMAT=a,b and RUNTIME=a,b limit them. TORCHCRATE_TOKEN is sent to a server.
    """
    if url:
        _bench_server(url, picture or variants[0].model.sample_image, clients, duration, as_json)
        return
    runtimes = axes.chosen(variants, "runtime")
    formats = axes.chosen(variants, "format") or axes.formats_of(runtimes)

    @_each_note_once()
    def one(settings: Settings) -> str:
        found = bench.bench(settings, formats, repeats, runtimes)
        rows: list[Sequence[str]] = [("VARIANT", "DEVICE", *_TIMING_COLUMNS, "MEMORY", "DIFFERENCE")]
        for row in found.results:
            on_gpu = f" + {progress.human_size(row.gpu_memory)} on the GPU" if row.gpu_memory else ""
            memory = progress.human_size(row.memory) + on_gpu
            difference = "other outputs" if row.difference is None else f"{row.difference:.1e}"
            rows.append((row.variant, row.device, *_timing_cells(row.timing), memory, difference))
        left_out = [f"{name}: left out. {_first_line(why)}" for name, why in found.left_out.items()]
        title = (
            f"{found.model}, {found.image_size}, batch {found.batch_size}, {found.precision}, "
            f"{found.threads} threads, {found.results[0].timing.runs} runs each"
        )
        lines = [title, console.table(rows), *left_out, *(["", found.command] if found.command else [])]
        console.result("\n".join(lines), asdict(found), as_json)
        _say_without_make(settings, found.changes, found.command)
        return f"fastest: {min(found.results, key=lambda row: row.timing.median_ms).variant}"

    for_each(axes.apart_from(variants, "format", "runtime"), one, as_json)


def _bench_server(url: str, picture: Path | None, clients: int, duration: float, as_json: bool) -> None:
    endpoint = load.Endpoint.parse(url, os.environ.get("TORCHCRATE_TOKEN", "").strip())
    body = (picture or CAT).read_bytes()
    load.require_answer(endpoint, body)
    with progress.step(f"Sending pictures to {endpoint.url} from {clients} clients"):
        load.run(endpoint, body, clients, min(1.0, duration / 5))  # warms the server
        found = load.run(endpoint, body, clients, duration)
    rows = [("requests/s", f"{found.requests_per_second:.1f}"), ("answered", str(found.answered))]
    rows += [(f"latency {name}", f"{value:.1f} ms") for name, value in found.latency_ms.items()]
    rows += [("failed", f"{count} ({why})") for why, count in found.failures.items()]
    console.result(console.table(rows), {"url": endpoint.url, **asdict(found)}, as_json)
    if failed := sum(found.failures.values()):
        raise StepError(
            f"{failed} of {failed + found.answered} requests failed, and the figures leave them out.",
            "A 429 means that the server's queue is full: use fewer --clients. Otherwise read its log.",
        )


@command(*EXPORT)
@_repeats(5)
@_option(
    "--max-latency-ms",
    envvar="MAX_LATENCY_MS",
    type=_Positive(),
    default=1000.0,
    help="The limit on a batch's p99 latency.",
)
def tune_command(variants: list[Settings], repeats: int | None, max_latency_ms: float, as_json: bool) -> None:
    """Find the batch size, precision, format and runtime with the most images/s on this machine.

    BATCH_SIZE, PRECISION, FORMAT and RUNTIME, each a value or a list, say what to try.
    """
    swept = ("batch_size", "precision", "format", "runtime")
    space = tune.Space(*(axes.chosen(variants, key) for key in swept))

    @_each_note_once()
    def one(settings: Settings) -> str:
        found = tune.tune(settings, space, max_latency_ms, repeats)
        details = tune_output.write(found, settings.output.out_dir)
        rows: list[Sequence[str]] = [("FORMAT", "PRECISION", "BATCH", *_TIMING_COLUMNS, "")]
        for trial in found.trials:
            status = "recommended" if trial == found.best else _first_line(trial.dropped or "")
            rows.append(
                (trial.title, trial.precision, str(trial.batch_size), *_timing_cells(trial.timing), status)
            )
        lines = [f"{found.model} on {found.device}, p99 up to {max_latency_ms:g} ms", console.table(rows)]
        console.result("\n".join([*lines, *(["", found.command] if found.command else [])]), details, as_json)
        console.say(f"Wrote {' and '.join(filter(None, (details['json'], details['plot'])))}.")
        if not found.command:
            raise tune.nothing_fits(found)
        _say_without_make(settings, found.changes, found.command)
        return found.command

    for_each(axes.apart_from(variants, *swept), one, as_json)


def _say_without_make(settings: Settings, changes: dict[str, str], command: str | None) -> None:
    if command and (typed := report.next_command("image", settings, **changes)) != command:
        console.say(f"Without make: {typed}")


_TIMING_COLUMNS = ("MEDIAN MS", "P99 MS", "MS/IMAGE", "IMAGES/S")


def _timing_cells(timing: Timing | None) -> Sequence[str]:
    if timing is None:
        return ["-"] * len(_TIMING_COLUMNS)
    times = (timing.median_ms, timing.p99_ms, timing.ms_per_image)
    return [*(f"{value:.2f}" for value in times), f"{timing.images_per_second:.1f}"]


def _first_line(text: str) -> str:
    return text.partition("\n")[0]
