"""How steps tell of their progress without printing: the CLI listens, and the Python API logs."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock

# Release 0.1.0 had these here.
from torchcrate.builder.parallel import in_parallel as in_parallel
from torchcrate.builder.parallel import stop_if_cancelled as stop_if_cancelled

log = logging.getLogger("torchcrate")
note = log.info
warn = log.warning
_counting = Lock()


@dataclass(eq=False)
class Step:
    """Running work. `total` and `done` count bytes, or else `unit`, where that is known."""

    title: str
    total: int | None = None
    done: int = 0
    unit: str | None = None
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def advance(self, amount: int) -> None:
        with _counting:
            self.done += amount


running: list[Step] = []


@contextmanager
def step(
    title: str, total: int | None = None, quiet: bool = False, unit: str | None = None
) -> Iterator[Step]:
    """Mark slow work. Any thread may have a step open."""
    current = Step(title, total, unit=unit)
    level = logging.DEBUG if quiet else logging.INFO
    log.log(level, "%s...", title, extra={"step": current})
    running.append(current)
    try:
        yield current
    finally:
        running.remove(current)
    log.log(level, "%s: %.1f s", title, current.seconds, extra={"step": current, "finished": True})


def human_size(size: float) -> str:
    for unit, factor, digits in (("GB", 1e9, 2), ("MB", 1e6, 0), ("kB", 1e3, 0)):
        if size >= factor:
            return f"{size / factor:.{digits}f} {unit}"
    return f"{size:.0f} B"
