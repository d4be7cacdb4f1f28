"""Threads for decoding and other work that would hold up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from torchcrate.serving.server.budget import Scratch

_Result = TypeVar("_Result")


class _Abandoned(Exception):
    """Nobody waits for the work any more."""


class Job:
    """What work on a thread is given."""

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
        self._scratch.give_back(0)  # wakes it if it waits

    def do(self, work: Callable[["Job"], _Result]) -> _Result:
        try:
            return work(self)
        finally:
            self._scratch.give_back(self._held)


class Workers:
    def __init__(self, threads: int, scratch: Scratch) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="worker")
        self._scratch = scratch

    async def run(self, work: Callable[[Job], _Result]) -> _Result:
        """Cancelled work is dropped if it has not begun, and otherwise stops at its next `check`."""
        job = Job(self._scratch)
        future = self._pool.submit(job.do, work)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            job.abandon()
            if not future.cancel():
                # The thread still uses the caller's memory, which must count until it lets go.
                with suppress(Exception):
                    await asyncio.wrap_future(future)
            raise
        finally:
            del future  # its exception's traceback holds this frame
