"""The memory that a v2 request's outputs take. A small request can ask for gigabytes of masks."""

from torchcrate.serving.backends.base import Row
from torchcrate.serving.config import MIB
from torchcrate.serving.errors import RequestError
from torchcrate.serving.service import Service
from torchcrate.serving.web.tensors import Inference

# A tensor is stacked, serialised, joined to the rest and compressed; as text, each float takes 16 bytes.
_BINARY_COPIES = 4
_JSON_COPIES = 10
_MEMORY_A_NAMED_CLASS = 256


class OutputBudget:
    """Outputs count against the server's buffer until `close`. `encoding` is what answering will take."""

    def __init__(self, service: Service, inference: Inference, body_size: int) -> None:
        self.encoding = 0
        self._service = service
        self._inference = inference
        self._body_size = body_size
        self._largest = {output.name: 0 for output in inference.outputs}
        self._held = 0

    def keep(self, rows: list[Row]) -> list[Row]:
        """The outputs that were asked for. Every row of the request counts as the largest one so far."""
        for name, size in self._largest.items():
            self._largest[name] = max(size, *(row[name].nbytes for row in rows))
        count, config = len(self._inference.inputs), self._service.config
        held = count * sum(self._largest.values())
        self.encoding = count * self._encoding_a_row()
        _check(self.encoding, config.decode_memory_mb, "TORCHCRATE_DECODE_MEMORY_MB")
        _check(self._body_size + held, config.buffer_mb, "TORCHCRATE_BUFFER_MB")
        if self._service.buffered + held - self._held > config.buffer_mb * MIB:
            raise RequestError(429, "The server holds as many answers as it can. Try again shortly.")
        self._service.buffered += held - self._held
        self._held = held
        return [{name: row[name] for name in self._largest} for row in rows]

    def close(self) -> None:
        self._service.buffered -= self._held

    def _encoding_a_row(self) -> int:
        return sum(
            self._largest[output.name] * (_BINARY_COPIES if output.binary else _JSON_COPIES)
            + min(output.classes, self._largest[output.name] // 4) * _MEMORY_A_NAMED_CLASS
            for output in self._inference.outputs
        )


def _check(size: int, limit_mb: int, variable: str) -> None:
    if size > limit_mb * MIB:
        raise RequestError(
            413,
            f"The answer would take {size // MIB + 1} MiB, and the limit is {limit_mb} MiB ({variable}). "
            "Send fewer rows, ask only for the `outputs` that you need, as binary data, or use /predict.",
        )
