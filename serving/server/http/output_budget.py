"""A v2 request's way through the model, within the budget. A small request can ask for gigabytes of masks."""

from collections.abc import Callable

from torchcrate.serving.errors import RequestError
from torchcrate.serving.outputs import Row
from torchcrate.serving.server.budget import Claim
from torchcrate.serving.server.config import MIB
from torchcrate.serving.server.http.tensors import Inference
from torchcrate.serving.server.service import Service
from torchcrate.serving.server.thread_pool import Job

# A tensor is stacked, serialised, joined to the rest and compressed; as text, each float takes 16 bytes.
_BINARY_COPIES = 4
_JSON_COPIES = 10
_MEMORY_A_NAMED_CLASS = 256


async def answer_tensors(
    service: Service, claim: Claim, inference: Inference, encode: Callable[[list[Row]], bytes]
) -> bytes:
    """`encode` runs on a worker. Its result takes the place of all else in `claim`: drop `inference` then."""
    sizes, body_size = _Sizes(service, inference), claim.size
    earlier: list[Row] = []

    def keep(job: Job) -> None:
        # Copies, since a row would keep its whole batch alive.
        earlier.extend({name: row[name].copy() for name in sizes.largest} for row in rows)

    def respond(job: Job) -> bytes:
        job.reserve(sizes.encoding)
        return encode([*earlier, *rows])

    # One batch at a time, so that a large request does not hold up the others.
    step = service.info.batch_size
    *starts, last = range(0, len(inference.inputs), step)
    for start in starts:
        async with service.infer(inference.inputs[start : start + step]) as rows:
            sizes.note(rows, body_size)
            claim.add(body_size + last * sizes.a_row - claim.size)
            await service.workers.run(keep)
    async with service.infer(inference.inputs[last:]) as rows:
        sizes.note(rows, body_size)
        content = await service.workers.run(respond)
    claim.answer(len(content), in_place_of=claim.size)
    return content


class _Sizes:
    """Of the outputs that were asked for. Every row of the request counts as the largest one so far."""

    def __init__(self, service: Service, inference: Inference) -> None:
        self.largest = {output.name: 0 for output in inference.outputs}
        self._config = service.config
        self._outputs = inference.outputs
        self._count = len(inference.inputs)

    @property
    def a_row(self) -> int:
        return sum(self.largest.values())

    @property
    def encoding(self) -> int:
        return self._count * sum(
            self.largest[output.name] * (_BINARY_COPIES if output.binary else _JSON_COPIES)
            + min(output.classes, self.largest[output.name] // 4) * _MEMORY_A_NAMED_CLASS
            for output in self._outputs
        )

    def note(self, rows: list[Row], body_size: int) -> None:
        for name, size in self.largest.items():
            self.largest[name] = max(size, *(row[name].nbytes for row in rows))
        _check(self.encoding, self._config.decode_memory_mb, "TORCHCRATE_DECODE_MEMORY_MB")
        _check(body_size + self._count * self.a_row, self._config.buffer_mb, "TORCHCRATE_BUFFER_MB")


def _check(size: int, limit_mb: int, variable: str) -> None:
    if size > limit_mb * MIB:
        raise RequestError(
            413,
            f"The answer would take {size // MIB + 1} MiB, and the limit is {limit_mb} MiB ({variable}). "
            "Send fewer rows, ask only for the `outputs` that you need, as binary data, or use /predict.",
        )
