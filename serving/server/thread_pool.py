"""Threads for decoding and other work that would hold up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from torchcrate.serving.server.memory_budget import Scratch

_Result = TypeVar("_Result")


class _Abandoned(Exception):
    """Nobody waits for the work any more."""


class Worker:
    """Handed to a function on the pool, to reserve scratch memory and to learn of cancellation."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._held = 0
        self._abandoned = False

    def reserve(self, size: int) -> None:
        """Wait until that many bytes are free, and hold them until the work ends. Call it once at most."""
        self._scratch.take(size, self.check)
        self._held = size

    def check(self) -> None:
        """End the work here if its caller was cancelled."""
        if self._abandoned:
            raise _Abandoned

    def abandon(self) -> None:
        self._abandoned = True
        self._scratch.release(0)  # wakes it if it waits

    def do(self, work: Callable[["Worker"], _Result]) -> _Result:
        try:
            return work(self)
        finally:
            self._scratch.release(self._held)


class ThreadPool:
    def __init__(self, threads: int, scratch: Scratch) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="worker")
        self._scratch = scratch

    async def run(self, work: Callable[[Worker], _Result]) -> _Result:
        """Cancelled work is dropped if it has not begun, and otherwise stops at its next `check`."""
        worker = Worker(self._scratch)
        future = self._pool.submit(worker.do, work)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            worker.abandon()
            if not future.cancel():
                # The thread still uses the caller's memory, which must count until it lets go.
                with suppress(Exception):
                    await asyncio.wrap_future(future)
            raise
        finally:
            del future  # its exception's traceback holds this frame
