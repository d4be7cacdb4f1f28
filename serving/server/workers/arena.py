"""Shared memory, in which a worker hands its inputs to the model's process."""

import ctypes
import mmap
import os
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchcrate.serving.server.memory import ARENA_BYTES

Slot = tuple[int, tuple[int, ...], str]  # an array's offset, shape and dtype
_ALIGNMENT = 64
_CLOSE_ON_EXEC = 1


def shared_memory(size: int) -> int:
    """Its descriptor. It is no file, so it needs neither /dev/shm nor a writable root, and cannot be left."""
    # From the C library, since conda's Python is built without `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"torchcrate", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(descriptor, size)
    return descriptor


class Arena:
    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, ARENA_BYTES)
        self._end = 0
        # A model's inputs come in two kinds at most, so a freed slot is simply kept for the next of its kind.
        self._free: defaultdict[object, list[Slot]] = defaultdict(list)

    def put(self, array: NDArray[Any]) -> Slot | None:
        """A copy of `array`, or None if there is no room. For one thread only."""
        kind = array.shape, array.dtype.str
        if self._free[kind]:
            slot = self._free[kind].pop()
        elif self._end + array.nbytes <= ARENA_BYTES:
            slot = self._end, *kind
            self._end += array.nbytes + -array.nbytes % _ALIGNMENT
        else:
            return None
        self.view(slot)[...] = array
        return slot

    def view(self, slot: Slot) -> NDArray[Any]:
        offset, shape, dtype = slot
        return np.ndarray(shape, dtype, self._memory, offset)

    def free(self, slot: Slot) -> None:
        self._free[slot[1:]].append(slot)
