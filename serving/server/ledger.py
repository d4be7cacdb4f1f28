"""The counts and the state that all of a server's processes share.

Each process writes only its own cells, so there is no lock that a killed one could leave held.
"""

import mmap
import threading
import time
from typing import Generic, TypeVar

# No process can wake another, so whoever waits for a count looks again this often.
POLL_SECONDS = 0.002
_COUNTS = (
    *("buffer", "tensors", "scratch"),
    *("queued", "in_flight", "connections", "readers", "probe_readers", "beats"),
)
_CELLS = 3  # of a count, for each process
_FLAGS = 4
_Value = TypeVar("_Value")


class Count:
    """A sum over processes. Any thread may use it."""

    def __init__(self, cells: memoryview | None = None, own: int = 0) -> None:
        """`cells` hold each process's part, what it waits for, and since when."""
        cells = cells or memoryview(bytearray(8 * _CELLS)).cast("q")
        self.parts, self._wanted, self._since = (cells[first::_CELLS] for first in range(_CELLS))
        self.own = own
        self._lock = threading.Lock()

    @property
    def total(self) -> int:
        return sum(self.parts)

    def add(self, more: int) -> None:
        with self._lock:
            self.parts[self.own] += more

    def try_add(self, more: int, limit: int) -> bool:
        """Adding comes before looking, so of two that race for the last room, no more than one gets it."""
        if self.total + more > limit:
            return False
        self.add(more)
        with self._lock:  # orders this read after that write, for other cores too
            fits = self.total <= limit
        if not fits:
            self.add(-more)
        return fits

    def try_add_in_turn(self, more: int, limit: int) -> bool:
        """Failing keeps a place in line, until `leave_line`, so that small jobs cannot starve a large one.

        Room is kept for those ahead in line, and the rest is free. Waiting until they have woken would
        keep a line going for as long as the server is busy. One thread of a process may be in line at a time.
        """
        mine = self._since[self.own] or time.monotonic_ns()
        kept = sum(size for size, since in zip(self._wanted, self._since, strict=True) if 0 < since < mine)
        if self.try_add(more, limit - kept):
            return True
        self._wanted[self.own], self._since[self.own] = more, mine
        return False

    def leave_line(self) -> None:
        self._since[self.own] = 0

    def clear(self, process: int) -> None:
        self.parts[process] = self._since[process] = 0


class Flag(Generic[_Value]):
    """One of `values`. It starts as the first."""

    def __init__(self, cell: memoryview, *values: _Value) -> None:
        self._cell, self._values = cell, values

    def get(self) -> _Value:
        return self._values[self._cell[0]]

    def set(self, value: _Value) -> None:
        self._cell[0] = self._values.index(value)

    def set_first(self, value: _Value) -> None:
        """Unless it has left its starting value."""
        if not self._cell[0]:
            self.set(value)


class Ledger:
    def __init__(self, workers: int = 0, own: int = 0, descriptor: int = -1) -> None:
        """The model's process is number 0. `descriptor` is shared memory of `size`; -1 makes its own."""
        cells = memoryview(mmap.mmap(descriptor, self.size(workers))).cast("q")
        self.device: Flag[str | None] = Flag(cells[0:], None, "cpu", "cuda")  # set once the check has passed
        self.fault: Flag[str | None] = Flag(cells[1:], None, "model hung", "hook hung", "device lost")
        self.draining = Flag(cells[2:], False, True)
        self.accepting = Flag(cells[3:], True, False)
        width = _CELLS * (workers + 1)
        self.counts = {
            name: Count(cells[_FLAGS + index * width :][:width], own) for index, name in enumerate(_COUNTS)
        }

    @staticmethod
    def size(workers: int) -> int:
        return 8 * (_FLAGS + len(_COUNTS) * _CELLS * (workers + 1))

    def clear(self, process: int) -> None:
        """Give back all that a process held when it ended."""
        for count in self.counts.values():
            count.clear(process)
