"""Threads for decoding and other work that would hold up the event loop."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from torchcrate.serving.errors import RequestError
from torchcrate.serving.server.memory_budget import Scratch

_Result = TypeVar("_Result")


class PoolJob:
    """Handed to a function on the pool, to reserve scratch memory and to learn of cancellation."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._held = 0
        self._abandoned = False
        self.hook: tuple[str, float] | None = None  # the one that runs, and since when

    @contextmanager
    def timed(self, hook: str) -> Iterator[None]:
        self.hook = hook, time.monotonic()
        try:
            yield
        finally:
            self.hook = None

    def reserve(self, size: int) -> None:
        """Wait until that many bytes are free, and hold them until the work ends. Call it once at most."""
        self._scratch.take(size, self.check)
        self._held = size

    def check(self) -> None:
        """End the work here if its caller was cancelled."""
        if self._abandoned:
            raise CancelledError

    def abandon(self) -> None:
        self._abandoned = True
        self._scratch.release(0)  # wakes it if it waits

    def do(self, work: Callable[["PoolJob"], _Result]) -> _Result:
        try:
            return work(self)
        finally:
            self._scratch.release(self._held)


class ThreadPool:
    def __init__(self, threads: int, scratch: Scratch) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="pool")
        self._scratch = scratch
        self._waiting: dict[PoolJob, Future[Any]] = {}
        self._refusal: str | None = None

    def longest_hook(self) -> tuple[float, str, PoolJob] | None:
        """The seconds, name and job of the hook that has run longest."""
        running = [(hook, job) for job in self._waiting if (hook := job.hook)]
        if not running:
            return None
        (name, since), job = min(running, key=lambda item: item[0][1])
        return time.monotonic() - since, name, job

    def fail(self, stuck: PoolJob | None, failure: str, refusal: str) -> None:
        """A thread cannot be stopped, and the others may wait for its memory. So all work fails."""
        self._refusal = refusal
        for job, future in self._waiting.items():
            job.abandon()
            with suppress(InvalidStateError):
                future.set_exception(
                    RequestError(500, failure) if job is stuck else RequestError(503, refusal)
                )
        self._waiting.clear()

    async def run(self, work: Callable[[PoolJob], _Result]) -> _Result:
        """Cancelled work is dropped if it has not begun, and otherwise stops at its next `check`."""
        if self._refusal:
            raise RequestError(503, self._refusal)
        job = PoolJob(self._scratch)
        # Not the executor's own future, which only its thread may finish.
        future: Future[_Result] = Future()
        self._waiting[job] = future
        self._pool.submit(_complete, future, job, work)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            job.abandon()
            future.cancel()
            # However often the caller is cancelled: while the thread runs, it uses the caller's memory,
            # and its hook must be timed.
            while not future.done():
                with suppress(Exception, asyncio.CancelledError):
                    await asyncio.wrap_future(future)
            raise
        finally:
            self._waiting.pop(job, None)
            del future  # its exception's traceback holds this frame


def _complete(future: Future[_Result], job: PoolJob, work: Callable[[PoolJob], _Result]) -> None:
    with suppress(InvalidStateError):  # `fail` was first
        try:
            if not future.done() and future.set_running_or_notify_cancel():
                future.set_result(job.do(work))
        except BaseException as error:
            future.set_exception(error)
        finally:
            del future  # as in `run`
