"""Threads for decoding and other work that would hold up the event loop, under one bound on memory."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from torchcrate.serving.config import MIB
from torchcrate.serving.errors import RequestError

Reserve = Callable[[int], None]
_Result = TypeVar("_Result")


class Workers:
    def __init__(self, threads: int, memory: int) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="worker")
        self._memory = self._free = memory
        self._freed = threading.Condition()
        self._turnstile = threading.Lock()

    async def run(self, work: Callable[[Reserve], _Result]) -> _Result:
        """`work` may call `reserve(size)` once, which waits until that many bytes are free.

        They are held until `work` returns, even if its caller is cancelled. Cancelled work that has not
        begun is dropped.
        """
        return await asyncio.wrap_future(self._pool.submit(self._with_memory, work))

    def _with_memory(self, work: Callable[[Reserve], _Result]) -> _Result:
        held = 0

        def reserve(size: int) -> None:
            nonlocal held
            if size > self._memory:
                raise RequestError(
                    413,
                    f"Decoding this could take {size // MIB + 1} MiB, and the limit is "
                    f"{self._memory // MIB} MiB (TORCHCRATE_DECODE_MEMORY_MB). Send something smaller.",
                )
            # The turnstile keeps a stream of small jobs from starving a large one.
            with self._turnstile, self._freed:
                self._freed.wait_for(lambda: self._free >= size)
                self._free -= size
                held += size

        try:
            return work(reserve)
        finally:
            with self._freed:
                self._free += held
                self._freed.notify()
