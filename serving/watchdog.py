"""Finds a hook that hangs outside a request: in a build, in `predict`, or while the server starts."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from torchcrate.serving.errors import HookError

_TICK_SECONDS = 0.2

picture: ContextVar[str | None] = ContextVar("picture", default=None)  # the file that this thread works on


@dataclass(frozen=True)
class _Call:
    file: Path
    line: int
    subject: str
    picture: str | None
    began: float
    least_seconds: float


_calls: dict[int, _Call] = {}  # by thread


@contextmanager
def timed(file: Path, line: int, subject: str, least_seconds: float = 0) -> Iterator[None]:
    """Enter around the user's code. It gets `least_seconds` even where the limit is shorter."""
    thread = threading.get_ident()
    _calls[thread] = _Call(file, line, subject, picture.get(), time.monotonic(), least_seconds)
    try:
        yield
    finally:
        del _calls[thread]


def is_busy() -> bool:
    return bool(_calls)


def check(seconds: float) -> None:
    """Raises HookError, with the line that it has reached, if a hook has run for longer."""
    for thread, call in _calls.copy().items():
        if time.monotonic() - call.began > (limit := max(seconds, call.least_seconds)):
            top = sys._current_frames().get(thread)
            stack = traceback.walk_stack(top) if top else ()
            line = next((at for frame, at in stack if frame.f_code.co_filename == str(call.file)), call.line)
            on = f" on {call.picture}" if call.picture else ""
            raise HookError(
                f"{call.file.name}:{line}: {call.subject} did not finish{on} within {limit:g} s. "
                "If it is only slow, raise TORCHCRATE_INFERENCE_TIMEOUT."
            )


@contextmanager
def watching(seconds: float, give_up: Callable[[HookError], object]) -> Iterator[None]:
    """A thread cannot be stopped, so `give_up` is called on another one, and must end the process."""
    done = threading.Event()

    def watch() -> None:
        try:
            while not done.wait(_TICK_SECONDS):
                check(seconds)
        except HookError as error:
            give_up(error)

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        yield
    finally:
        done.set()
