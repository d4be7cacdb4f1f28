"""The model behind the routes: its state, its queue, and the way of a picture through it."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchcrate.preprocessing.errors import LimitError, PictureError
from torchcrate.preprocessing.pipeline import prepare
from torchcrate.serving import tasks
from torchcrate.serving.backends.base import Batch, Row
from torchcrate.serving.batcher import Batcher
from torchcrate.serving.config import MIB, Config
from torchcrate.serving.errors import RequestError, ServingError
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.metrics import Metrics
from torchcrate.serving.workers import Reserve, Workers

_MASK_BYTES_A_PIXEL = 20


class Service:
    """Used from the event loop only, but for `batcher`."""

    def __init__(self, info: ModelInfo, config: Config, threads: int) -> None:
        self.info = info
        self.config = config
        self.name = config.served_name or info.name
        self.metrics = Metrics()
        self.workers = Workers(threads, config.decode_memory_mb * MIB)
        self.batcher = Batcher(info.batch_size, self._observe_batch, config.inference_timeout)
        self.device: str | None = None  # known once the self-check has passed
        self.draining = False
        self.accepting = True
        self.in_flight = 0  # requests for the model, from their headers to their answer
        self.queued = 0
        self.buffered = 0  # bytes of request bodies
        self.metrics.queue_depth.set_function(lambda: self.queued)
        self.metrics.ready.set_function(lambda: self.status == "ready")

    @property
    def status(self) -> str:
        if self.batcher.fault:
            return self.batcher.fault
        if self.draining:
            return "stopping"
        return "ready" if self.device else "starting"

    def check_open(self) -> None:
        """Refuse at once, before its body is read, a request that could not be queued now."""
        if not (self.device and self.accepting) or self.batcher.fault:
            raise RequestError(503, f"The server is not ready: {self.status}.")
        self._check_room(1)

    @contextmanager
    def queue_places(self, places: int, held: int = 0) -> Iterator[None]:
        """Hold `places` in all, of which the request has `held` already."""
        if places > (limit := self.config.max_queue):
            raise RequestError(413, f"A request can hold {limit} pictures at most. Send them in several.")
        self._check_room(places - held)
        self.queued += places - held
        try:
            yield
        finally:
            self.queued -= places - held

    async def predict(self, picture: bytes, **options: Any) -> dict[str, Any]:
        """`options` are those of `tasks.answer`."""
        recipe, limits = self.info.recipe, self.config.limits
        try:
            prepared = await self.workers.run(lambda reserve: prepare(picture, recipe, limits, reserve))
        except PictureError as error:
            raise RequestError(422 if isinstance(error, LimitError) else 400, str(error)) from None
        (row,) = await self.infer(prepared.array[None])

        def answer(reserve: Reserve | None = None) -> dict[str, Any]:
            if reserve:
                reserve(_MASK_BYTES_A_PIXEL * math.prod(prepared.placement.picture_size))
            return tasks.answer(self.info, row, prepared.placement, **options)

        try:
            # Ranking classes takes less time than a change of thread; drawing masks does not.
            return answer() if self.info.task == "classification" else await self.workers.run(answer)
        except ServingError as error:
            raise RequestError(500, str(error)) from None

    async def infer(self, inputs: Batch) -> list[Row]:
        """Rows queue one batch at a time, so that a large request does not hold up the others."""
        rows: list[Row] = []
        for start in range(0, len(inputs), self.info.batch_size):
            futures = self.batcher.submit(inputs[start : start + self.info.batch_size])
            try:
                rows += [await asyncio.wrap_future(future) for future in futures]
            finally:
                for future in futures:
                    future.cancel()
        return rows

    def _check_room(self, places: int) -> None:
        if self.queued + places > self.config.max_queue:
            raise RequestError(429, f"The queue is full ({self.config.max_queue} places). Try again shortly.")

    def _observe_batch(self, size: int, seconds: float) -> None:
        self.metrics.batch_size.observe(size)
        self.metrics.batch_seconds.observe(seconds)
