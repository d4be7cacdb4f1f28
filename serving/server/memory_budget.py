"""Counts and limits the memory of all requests, from their first byte in to their last byte out.

The shares are taken in one order, so no two requests can wait for each other:

1. The buffer is never waited for. What does not fit is refused.
2. `Tensors` is waited for by those who hold none of it.
3. `Scratch` is waited for by the pool's threads, which wait for nothing once they have it.
"""

import asyncio
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from torchcrate.serving.errors import RequestError
from torchcrate.serving.outputs import Row
from torchcrate.serving.server.config import MIB
from torchcrate.serving.server.ledger import POLL_SECONDS, Count, Ledger
from torchcrate.serving.server.memory import Shares

# Finished work is not thrown away over so little. The queue bounds how many such answers there can be.
_SMALL_ANSWER = 64 * 1024
_FULL = "The server holds as many uploads and answers as it can. Try again shortly."


class Budget:
    def __init__(self, shares: Shares, row_bytes: int, ledger: Ledger) -> None:
        self.buffer = Share(shares.buffer, ledger.counts["buffer"])
        self.tensors = Tensors(shares.tensors, ledger.counts["tensors"], row_bytes)
        self.scratch = Scratch(shares.scratch, ledger.counts["scratch"])


class Share:
    """`size` is for all of the server's processes together."""

    def __init__(self, size: int, count: Count | None = None) -> None:
        self.size, self.count = size, count or Count()

    @property
    def used(self) -> int:
        return self.count.total


class Claim:
    """One request's part of the buffer. Close it once the answer has been sent. For the event loop only."""

    def __init__(self, buffer: Share) -> None:
        self._buffer = buffer
        self.size = 0

    def check(self, more: int) -> None:
        if more <= 0:
            return
        if self.size + more > self._buffer.size:
            raise RequestError(
                413,
                f"This request and its answer would take {(self.size + more) // MIB + 1} MiB, and the limit "
                f"is {self._buffer.size // MIB} MiB (TORCHCRATE_BUFFER_MB). Send less in one request.",
            )
        if self._buffer.used + more > self._buffer.size:
            raise RequestError(429, _FULL)

    def add(self, more: int) -> None:
        self.check(more)
        if more <= 0:
            self._count(more)
        elif self._buffer.count.try_add(more, self._buffer.size):
            self.size += more
        else:
            raise RequestError(429, _FULL)

    def add_answer(self, size: int, in_place_of: int) -> None:
        (self.add if size > _SMALL_ANSWER else self._count)(size - in_place_of)

    def close(self) -> None:
        self._count(-self.size)

    def _count(self, more: int) -> None:
        self.size += more
        self._buffer.count.add(more)


class Reservation:
    """Memory for some rows' inputs and outputs. `rows` is emptied when it is released."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.batches: list[int] = []


class QueuedShare(Share):
    """A share that is waited for, in the order of arrival. For the event loop only."""

    def __init__(self, size: int, count: Count) -> None:
        super().__init__(size, count)
        self._turnstile = asyncio.Lock()
        self._freed = asyncio.Event()

    def is_full(self) -> bool:
        return self._turnstile.locked() or self.used >= self.size

    async def take(self, wanted: Callable[[], int]) -> int:
        """`wanted` may change during the wait. Returns what was taken."""
        async with self._turnstile:
            try:
                while not self.count.try_add_in_turn(size := wanted(), self.size):
                    self._freed.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(POLL_SECONDS):
                            await self._freed.wait()
            finally:
                self.count.leave_line()
        return size

    def release(self, size: int) -> None:
        self.count.add(-size)
        self._freed.set()


class Tensors(QueuedShare):
    def __init__(self, size: int, count: Count, row_bytes: int) -> None:
        super().__init__(size, count)
        self._row_bytes = row_bytes
        # By batch: rows are views of their batch's arrays, so none is freed before the last is done with.
        self._users: Counter[int] = Counter()
        self._held: Counter[int] = Counter()

    @asynccontextmanager
    async def reserve(self, count: int) -> AsyncIterator[Reservation]:
        """Wait until `count` rows fit."""
        held = await self.take(lambda: min(count * self._row_bytes, self.size))
        reservation = Reservation()
        try:
            yield reservation
        finally:
            self._release(reservation, held)

    def fill(self, reservation: Reservation, row: Row, input_bytes: int) -> None:
        # Where outputs vary, later rows count as the largest so far.
        self._row_bytes = max(self._row_bytes, input_bytes + sum(array.nbytes for array in row.values()))
        largest = max(row.values(), key=lambda array: array.nbytes)
        key = id(largest if largest.base is None else largest.base)
        self._users[key] += 1
        reservation.rows.append(row)
        reservation.batches.append(key)

    def _release(self, reservation: Reservation, held: int) -> None:
        each, rest = divmod(held, len(reservation.batches)) if reservation.batches else (0, held)
        self.release(rest)
        for key in reservation.batches:
            self._users[key] -= 1
            self._held[key] += each
            if not self._users[key]:
                del self._users[key]
                self.release(self._held.pop(key))
        reservation.rows.clear()


class Scratch(Share):
    """For any thread."""

    def __init__(self, size: int, count: Count | None = None) -> None:
        super().__init__(size, count)
        self._freed = threading.Condition()
        self._turnstile = threading.Lock()

    def take(self, size: int, check: Callable[[], None]) -> None:
        """Wait until `size` bytes are free. `check` ends the wait by raising."""
        if size > self.size:
            raise RequestError(
                413,
                f"Decoding or answering this could take {size // MIB + 1} MiB, and the limit is "
                f"{self.size // MIB} MiB (TORCHCRATE_DECODE_MEMORY_MB). Send something smaller.",
            )
        # The turnstile keeps a stream of small jobs from starving a large one.
        with self._turnstile, self._freed:
            check()
            try:
                while not self.count.try_add_in_turn(size, self.size):
                    self._freed.wait(POLL_SECONDS)
                    check()
            finally:
                self.count.leave_line()

    def release(self, size: int) -> None:
        with self._freed:
            self.count.add(-size)
            self._freed.notify()
