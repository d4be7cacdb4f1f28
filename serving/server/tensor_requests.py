"""Checks a request of raw tensors, and runs it within the memory budget, for any transport."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchcrate.serving.errors import RequestError
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.server.config import MIB
from torchcrate.serving.server.memory_budget import Claim
from torchcrate.serving.server.service import Service
from torchcrate.serving.server.thread_pool import Worker

MAX_ROWS = 4096
# A tensor is stacked, serialised, joined to the rest and compressed; as text, each float takes 16 bytes.
_BINARY_COPIES = 4
_JSON_COPIES = 10
_MEMORY_PER_NAMED_CLASS = 256


@dataclass(frozen=True)
class Output:
    name: str
    binary: bool
    classes: int = 0  # how many of the best to name, in place of the tensor


@dataclass(frozen=True)
class TensorRequest:
    inputs: Batch
    outputs: tuple[Output, ...]
    id: str | None = None

    def __post_init__(self) -> None:
        if not np.isfinite(self.inputs).all():
            raise RequestError(400, "The input holds NaN or infinity, or a number too large for FP32.")


async def answer_tensors(
    service: Service, claim: Claim, request: TensorRequest, encode: Callable[[list[Row]], bytes]
) -> bytes:
    """`encode` runs on the pool. Its result takes the place of all else in `claim`: drop `request` then."""
    count, body_size, config = len(request.inputs), claim.size, service.config
    # A small request can ask for gigabytes of masks, so every row counts as the largest one so far.
    largest = {output.name: 0 for output in request.outputs}
    earlier: list[Row] = []

    def keep(worker: Worker) -> None:
        # Copies, since a row would keep its whole batch alive.
        earlier.extend({name: row[name].copy() for name in largest} for row in rows)

    def respond(worker: Worker) -> bytes:
        worker.reserve(encoding_size)
        return encode([*earlier, *rows])

    # One batch at a time, so that a large request does not hold up the others.
    starts = range(0, count, service.info.batch_size)
    for start in starts:
        async with service.infer(request.inputs[start : start + starts.step]) as rows:
            largest = {name: max(size, *(row[name].nbytes for row in rows)) for name, size in largest.items()}
            row_size = sum(largest.values())
            encoding_size = count * sum(_encoding_size(one, largest[one.name]) for one in request.outputs)
            _check(encoding_size, config.decode_memory_mb, "TORCHCRATE_DECODE_MEMORY_MB")
            _check(body_size + count * row_size, config.buffer_mb, "TORCHCRATE_BUFFER_MB")
            if start == starts[-1]:
                content = await service.pool.run(respond)
            else:
                claim.add(body_size + starts[-1] * row_size - claim.size)
                await service.pool.run(keep)
    claim.add_answer(len(content), in_place_of=claim.size)
    return content


def datatype(dtype: str | np.dtype[Any]) -> str:
    """Floats of any precision leave the model as FP32."""
    name = str(dtype)
    return "FP32" if "float" in name else name.upper()


def input_shape(info: ModelInfo) -> list[int]:
    return [-1, *info.recipe.shape]


def checked_shape(shape: list[int], info: ModelInfo) -> list[int]:
    if shape[1:] != input_shape(info)[1:] or shape[0] < 1:
        raise RequestError(400, f"The input's shape is {shape[:8]}, and the model takes {input_shape(info)}.")
    if shape[0] > MAX_ROWS:
        raise RequestError(413, f"A request can hold {MAX_ROWS} rows at most. Send them in several.")
    return shape


def from_binary(binary: memoryview, shape: list[int]) -> Batch:
    if len(binary) != (size := 4 * math.prod(shape)):
        raise RequestError(400, f"FP32 of the shape {shape} takes {size} bytes, and {len(binary)} came.")
    # The JSON before it has any length, and native kernels expect aligned floats.
    return np.require(np.frombuffer(binary, "<f4").reshape(shape), np.float32, ["ALIGNED"])


def stacked(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Pictures have different numbers of detections, so shorter rows are filled with zeros."""
    sides = map(max, zip(*(array.shape for array in arrays), strict=True))
    stacked = np.zeros((len(arrays), *sides), arrays[0].dtype)
    for index, array in enumerate(arrays):
        stacked[index, ...][tuple(slice(side) for side in array.shape)] = array
    return stacked


def best(values: NDArray[Any], count: int, labels: Sequence[str] | None) -> list[str]:
    order = np.argsort(-values.astype(np.float64), kind="stable")[:count]
    return [f"{values[index]:f}:{index}" + (f":{labels[index]}" if labels else "") for index in order]


def _encoding_size(output: Output, size: int) -> int:
    copies = _BINARY_COPIES if output.binary else _JSON_COPIES
    return copies * size + min(output.classes, size // 4) * _MEMORY_PER_NAMED_CLASS


def _check(size: int, limit_mb: int, variable: str) -> None:
    if size > limit_mb * MIB:
        raise RequestError(
            413,
            f"The answer would take {size // MIB + 1} MiB, and the limit is {limit_mb} MiB ({variable}). "
            "Send fewer rows, ask only for the `outputs` that you need, as binary data, or use /predict.",
        )
