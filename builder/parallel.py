"""Jobs on several threads, which Ctrl-C or one job's failure ends together."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import Event, local
from typing import TypeVar

T = TypeVar("T")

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
