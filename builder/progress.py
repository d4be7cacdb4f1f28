"""How steps tell of their progress without printing: the CLI listens, and the Python API logs."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Event, Lock, local
from typing import TypeVar

T = TypeVar("T")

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


_job = local()


def stop_if_cancelled() -> None:
    """Long loops call this, so that Ctrl-C or another job's failure ends them."""
    if any(event.is_set() for event in getattr(_job, "cancellers", ())):
        raise CancelledError


@contextmanager
def _pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Its jobs are cancelled when the block ends, or when the job that runs the block is."""
    cancellers = (cancelled := Event(), *getattr(_job, "cancellers", ()))
    pool = ThreadPoolExecutor(threads, initializer=lambda: setattr(_job, "cancellers", cancellers))
    try:
        yield pool
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def in_parallel(jobs: Iterable[Callable[[], T]], threads: int = 4) -> list[T]:
    with _pool(threads) as pool:
        futures = [pool.submit(job) for job in jobs]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        return [future.result() for future in futures]


@contextmanager
def in_background(job: Callable[[], object]) -> Iterator[None]:
    """Run `job` beside the block. The block's end waits for it, and the block's failure cancels it."""
    with _pool(1) as pool:
        future = pool.submit(job)
        yield
        future.result()


def human_size(size: float) -> str:
    for unit, factor, digits in (("GB", 1e9, 2), ("MB", 1e6, 0), ("kB", 1e3, 0)):
        if size >= factor:
            return f"{size / factor:.{digits}f} {unit}"
    return f"{size:.0f} B"
