"""The sizes of the server's memory budget, which also set a pod's limit. Standard library only."""

import math
from dataclasses import dataclass
from typing import Self

from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.server.config import MIB, Config

# What a side that varies is taken to be until the model shows more: torchvision's cap on detections.
VARYING_SIDE = 100
# Lets a small model's whole queue be decoded ahead of it.
_MIN_TENSOR_BYTES = 128 * MIB
ARENA_BYTES = 32 * MIB  # the shared memory of each worker
# Beside its part of the shares, a worker holds Python and its libraries, Pillow's pool and its arena.
WORKER_BYTES = (96 + 64) * MIB + ARENA_BYTES
# By default. Together they can prepare about as many pictures as the model's process can take.
_MOST_WORKERS = 12


def worker_count(config: Config, cpus: int, gpu: bool) -> int:
    """1 stands for a single process. On a CPU, the model needs most of the cores; beside a GPU, one."""
    return config.workers or max(1, min(cpus - 1 if gpu else cpus // 8, _MOST_WORKERS))


def input_bytes(shape: tuple[int, int, int]) -> int:
    return 4 * math.prod(shape)


def output_bytes(info: ModelInfo) -> int:
    """Of one picture. Floats of any precision leave the model in 4 bytes."""
    return sum(
        (8 if spec.dtype.endswith("int64") else 4)
        * math.prod(VARYING_SIDE if side < 0 else side for side in spec.shape[1:])
        for spec in info.outputs
    )


@dataclass(frozen=True)
class Shares:
    """Bytes. Whatever a request holds is counted in one of them."""

    buffer: int  # bodies, and answers until they are sent
    tensors: int  # the model's inputs and outputs
    scratch: int  # decoding and encoding

    @classmethod
    def of(cls, config: Config, batch_size: int, row_bytes: int) -> Self:
        """`row_bytes` are one picture's input and outputs."""
        # A batch for each instance, and one more that is being prepared or answered.
        tensors = max(_MIN_TENSOR_BYTES, (config.instances + 1) * batch_size * row_bytes)
        return cls(config.buffer_mb * MIB, tensors, config.decode_memory_mb * MIB)

    @property
    def total(self) -> int:
        return self.buffer + self.tensors + self.scratch
