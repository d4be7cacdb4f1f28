"""Results go to stdout; progress, summaries and errors to stderr."""

import errno
import json
import logging
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.text import Text

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError, StepError, TorchcrateError
from torchcrate.serving.errors import FolderError, ServingError

_HEARTBEAT_SECONDS = 15
_stderr = Console(stderr=True, soft_wrap=True, highlight=False, markup=False, emoji=False)


def say(text: str, style: str | None = None) -> None:
    _stderr.print(text, style=style)


def error(failure: TorchcrateError) -> None:
    say(f"error: {failure.problem}", "red")
    if failure.remedy:
        say(failure.remedy)


def abort(failure: TorchcrateError) -> NoReturn:
    """For any thread, when another one hangs. Python's own exit would wait for that one."""
    error(failure)
    _stderr.show_cursor()
    os._exit(failure.exit_status)


def expected(failure: Exception) -> TorchcrateError | None:
    """The message for a failure that is no bug of ours."""
    if isinstance(failure, TorchcrateError):
        return failure
    if isinstance(failure, ServingError):
        return (InputError if isinstance(failure, FolderError) else StepError)(str(failure))
    if isinstance(failure, OSError) and failure.errno in (errno.ENOSPC, errno.EDQUOT):
        return StepError(
            f"The disk is full ({failure}).",
            "Free some space; `torchcrate clean` shows what torchcrate holds.",
        )
    if isinstance(failure, OSError) and failure.filename:
        return StepError(
            f"Cannot use {failure.filename}: {failure.strerror}.",
            "Check the path and its permissions; OUT_DIR and TORCHCRATE_CACHE say where torchcrate writes.",
        )
    return None


def result(text: str, details: Mapping[str, Any], as_json: bool) -> None:
    """One result: `text`, or under --json `details` on one line."""
    print(json.dumps(details, default=str) if as_json else text, flush=True)


def table(rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns of plain text; the first row may be a header."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _describe(step: progress.Step) -> str:
    share = f"{progress.human_size(step.done)} of {progress.human_size(step.total)}, " if step.total else ""
    if step.unit:
        share = f"{step.done:,} of {step.total:,} {step.unit}, "
    return f"{step.title}... {share}{step.seconds:.0f} s"


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"warning: {record.getMessage()}", "yellow")
        elif not (_stderr.is_terminal and hasattr(record, "step") and not hasattr(record, "finished")):
            say(record.getMessage(), "dim" if record.levelno < logging.INFO else None)


@contextmanager
def _spinners() -> Iterator[None]:
    spinner = Spinner("dots")

    def draw() -> Group:
        frame = spinner.render(_stderr.get_time())
        steps = progress.running[:]
        bars = (ProgressBar(step.total, step.done, width=60) for step in steps if step.unit)
        return Group(*(Text(f"{frame} {_describe(step)}") for step in steps), *bars)

    with Live(console=_stderr, get_renderable=draw, transient=True, redirect_stdout=sys.stdout.isatty()):
        yield


@contextmanager
def _heartbeat() -> Iterator[None]:
    """In a log file, a line now and then shows that a long step is alive."""
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(_HEARTBEAT_SECONDS):
            for step in progress.running[:]:
                if step.seconds > _HEARTBEAT_SECONDS:
                    say(_describe(step))

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


@contextmanager
def showing_progress(verbose: bool) -> Iterator[None]:
    printer = _Printer()
    progress.log.addHandler(printer)
    progress.log.setLevel(logging.DEBUG if verbose else logging.INFO)
    try:
        with _spinners() if _stderr.is_terminal else _heartbeat():
            yield
    finally:
        progress.log.removeHandler(printer)
