"""Runs a request of the Open Inference Protocol within the memory budget, for any transport."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from torchcrate.serving import logs, tasks
from torchcrate.serving.errors import RequestError
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.server.config import MIB
from torchcrate.serving.server.memory_budget import Claim
from torchcrate.serving.server.service import Service
from torchcrate.serving.server.tensor_requests import Output, PictureRequest, TensorRequest, datatype
from torchcrate.serving.server.thread_pool import PoolJob

# A tensor is stacked, serialised, joined to the rest and compressed; as text, each float takes 16 bytes.
_BINARY_COPIES = 4
_JSON_COPIES = 10
_MEMORY_PER_NAMED_CLASS = 256

Encode = Callable[[list[Row]], bytes]


@dataclass(frozen=True)
class Tensor:
    """One output of all rows."""

    datatype: str
    shape: list[int]
    data: NDArray[Any] | list[str]

    @classmethod
    def of(cls, output: Output, rows: Sequence[Row], info: ModelInfo) -> "Tensor":
        if output.is_answer:
            return cls("BYTES", [len(rows)], [row[output.name].tobytes().decode() for row in rows])
        array = stacked([row[output.name] for row in rows])
        if not output.classes:
            return cls(datatype(array.dtype), list(array.shape), array)
        task = tasks.named(info.task)
        labels = info.labels if task.has_scores and not task.has_background else None
        texts = [text for row in array for text in best(row.ravel(), output.classes, labels)]
        return cls("BYTES", [len(rows), len(texts) // len(rows)], texts)

    def to_binary(self) -> bytes:
        if isinstance(self.data, list):
            return b"".join(len(data).to_bytes(4, "little") + data for data in map(str.encode, self.data))
        return self.data.astype(self.data.dtype.newbyteorder("<"), copy=False).tobytes()


async def answer(
    service: Service, claim: Claim, request: TensorRequest | PictureRequest, encode: Encode
) -> bytes:
    """The caller holds one place in the queue, and `encode` runs on the pool.

    Its result takes the place of all else in `claim`: drop `request` then.
    """
    if isinstance(request, PictureRequest):
        content = await _answer_pictures(service, claim, request, encode)
    else:
        if service.info.hooks:
            logs.seldom("hooks skipped", reason="A request sent a tensor, and hooks apply only to pictures.")
        # The inputs take the body's place, and `0,` is shorter than its float.
        claim.add(max(0, request.inputs.nbytes - claim.size))
        content = await _answer_tensors(service, claim, request, encode)
    claim.add_answer(len(content), in_place_of=claim.size)
    return content


async def _answer_tensors(service: Service, claim: Claim, request: TensorRequest, encode: Encode) -> bytes:
    count, body_size = len(request.inputs), claim.size
    largest = _Largest(service, request.outputs, count, body_size)
    earlier: list[Row] = []

    def keep(job: PoolJob) -> None:
        earlier.extend(largest.copy_of(row) for row in rows)

    def respond(job: PoolJob) -> bytes:
        job.reserve(largest.encoding_size)
        return encode([*earlier, *rows])

    # One batch at a time, so that a large request does not hold up the others.
    starts = range(0, count, service.info.batch_size)
    for start in starts:
        async with service.infer(request.inputs[start : start + starts.step]) as rows:
            largest.admit(rows)
            if start == starts[-1]:
                content = await service.pool.run(respond)
            else:
                claim.add(body_size + starts[-1] * largest.row_size - claim.size)
                await service.pool.run(keep)
    return content


async def _answer_pictures(service: Service, claim: Claim, request: PictureRequest, encode: Encode) -> bytes:
    """The protocol has no place for one row's error, so a bad picture fails the request."""
    count = len(request.pictures)
    largest = _Largest(service, request.outputs, count, claim.size)
    answer_name = next((output.name for output in request.outputs if output.is_answer), None)
    rows: list[Row] = [{} for _ in range(count)]
    failures: list[RequestError] = []

    async def predict(index: int, picture: bytes) -> None:
        async def keep(row: Row) -> None:
            wanted = {name: array for name, array in row.items() if name in largest.sizes}
            largest.admit([wanted])
            claim.add(sum(array.nbytes for array in wanted.values()))
            rows[index].update(await service.pool.run(lambda job: largest.copy_of(wanted)))

        try:
            content = await service.predict(
                claim, picture, orjson.dumps if answer_name else None, request.options, keep
            )
            if answer_name:
                rows[index][answer_name] = np.frombuffer(content, np.uint8)
                largest.admit([rows[index]])
        except RequestError as error:
            which = f"Picture {index + 1} of {count}: " if count > 1 else ""
            failures.append(RequestError(error.status, f"{which}{error.without_frames()}"))
            for task in running:
                task.cancel()

    def respond(job: PoolJob) -> bytes:
        job.reserve(largest.encoding_size)
        return encode(rows)

    try:
        with service.queue_places(count, held=1):
            async with asyncio.TaskGroup() as group:
                running = [group.create_task(predict(*item)) for item in enumerate(request.pictures)]
                request.pictures.clear()  # each is freed as its answer takes its place
        if failures:
            raise failures[0]
        return await service.pool.run(respond)
    finally:
        rows.clear()  # cancelled tasks keep this frame until a garbage collection


class _Largest:
    """A small request can ask for gigabytes of masks, so every row counts as the largest one so far."""

    def __init__(self, service: Service, outputs: Sequence[Output], count: int, body_size: int) -> None:
        self._config, self._outputs, self._count, self._body_size = service.config, outputs, count, body_size
        self.sizes = {output.name: 0 for output in outputs}

    @property
    def row_size(self) -> int:
        return sum(self.sizes.values())

    @property
    def encoding_size(self) -> int:
        return self._count * sum(_encoding_size(output, self.sizes[output.name]) for output in self._outputs)

    def admit(self, rows: Sequence[Row]) -> None:
        for row in rows:
            for name in self.sizes.keys() & row.keys():
                self.sizes[name] = max(self.sizes[name], row[name].nbytes)
        _check(self.encoding_size, self._config.decode_memory_mb, "TORCHCRATE_DECODE_MEMORY_MB")
        _check(self._body_size + self._count * self.row_size, self._config.buffer_mb, "TORCHCRATE_BUFFER_MB")

    def copy_of(self, row: Row) -> Row:
        """The row itself would keep its whole batch alive."""
        return {name: array.copy() for name, array in row.items() if name in self.sizes}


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
