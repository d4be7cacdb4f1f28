"""Counts and limits the memory of all requests, from their first byte in to their last byte out.

The shares are taken in one order, so no two requests can wait for each other:

1. `Buffer` is never waited for. What does not fit is refused.
2. `Tensors` is waited for by those who hold none of it.
3. `Scratch` is waited for by worker threads, which wait for nothing once they have it.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from torchcrate.serving.errors import RequestError
from torchcrate.serving.outputs import Row
from torchcrate.serving.server.config import MIB
from torchcrate.serving.server.memory import Shares

# Finished work is not thrown away over so little. The queue bounds how many such answers there can be.
_SMALL_ANSWER = 64 * 1024


class Budget:
    def __init__(self, shares: Shares, row_bytes: int) -> None:
        self.buffer = Buffer(shares.buffer)
        self.tensors = Tensors(shares.tensors, row_bytes)
        self.scratch = Scratch(shares.scratch)


@dataclass
class Buffer:
    size: int
    used: int = 0


class Claim:
    """One request's part of the buffer. Close it once the answer has been sent. For the event loop only."""

    def __init__(self, buffer: Buffer) -> None:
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
            raise RequestError(
                429, "The server holds as many uploads and answers as it can. Try again shortly."
            )

    def add(self, more: int) -> None:
        self.check(more)
        self._count(more)

    def add_answer(self, size: int, in_place_of: int) -> None:
        if size > _SMALL_ANSWER:
            self.check(size - in_place_of)
        self._count(size - in_place_of)

    def close(self) -> None:
        self._count(-self.size)

    def _count(self, more: int) -> None:
        self.size += more
        self._buffer.used += more


@dataclass
class _Batch:
    """Rows are views of their batch's arrays, so none is freed before the last is done with."""

    users: int = 0
    held: int = 0


class Reservation:
    """Memory for some rows' inputs and outputs. `rows` is emptied when it is released."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.batches: list[int] = []


class Tensors:
    """For the event loop only."""

    def __init__(self, size: int, row_bytes: int) -> None:
        self.size = size
        self.used = 0
        self._row_bytes = row_bytes
        self._batches: dict[int, _Batch] = {}
        self._turnstile = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def reserve(self, count: int) -> AsyncIterator[Reservation]:
        """Wait, in the order of arrival, until `count` rows fit."""
        async with self._turnstile:
            while self.used + (held := min(count * self._row_bytes, self.size)) > self.size:
                self._freed.clear()
                await self._freed.wait()
            self.used += held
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
        self._batches.setdefault(key, _Batch()).users += 1
        reservation.rows.append(row)
        reservation.batches.append(key)

    def _release(self, reservation: Reservation, held: int) -> None:
        each, rest = divmod(held, len(reservation.batches)) if reservation.batches else (0, held)
        self.used -= rest
        for key in reservation.batches:
            batch = self._batches[key]
            batch.users -= 1
            batch.held += each
            if not batch.users:
                self.used -= self._batches.pop(key).held
        reservation.rows.clear()
        self._freed.set()


class Scratch:
    """For any thread."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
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
            while self.used + size > self.size:
                self._freed.wait()
                check()
            self.used += size

    def release(self, size: int) -> None:
        with self._freed:
            self.used -= size
            self._freed.notify()
