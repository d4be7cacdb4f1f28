"""Holds the request queue and runs preprocessing, inference and postprocessing, for any transport."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

from torchcrate.preprocessing.errors import LimitError, PictureError
from torchcrate.serving.errors import RequestError, ServingError
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.server import memory
from torchcrate.serving.server.batcher import Batcher
from torchcrate.serving.server.budget import Budget, Claim, Room
from torchcrate.serving.server.config import Config
from torchcrate.serving.server.metrics import Metrics
from torchcrate.serving.server.thread_pool import Job, Workers
from torchcrate.serving.tasks.base import Answer, Options


class Service:
    """Used from the event loop only, but for `batcher`."""

    def __init__(self, info: ModelInfo, config: Config, threads: int) -> None:
        self.info = info
        self.config = config
        self.name = config.served_name or info.name
        self.predictor = Predictor(info, config.limits)
        self.metrics = Metrics()
        row_bytes = memory.input_bytes(info.recipe.shape) + memory.output_bytes(info)
        self.budget = Budget(memory.Shares.of(config, info.batch_size, row_bytes), row_bytes)
        self.workers = Workers(threads, self.budget.scratch)
        self.batcher = Batcher(info.batch_size, self._observe_batch, config.inference_timeout)
        self.device: str | None = None  # known once the self-check has passed
        self.draining = False
        self.accepting = True
        self.in_flight = 0  # requests for the model, from their headers until their answer is sent
        self.queued = 0
        self.metrics.watch(self.budget)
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

    @contextmanager
    def request(self) -> Iterator[Claim]:
        """Enter before a request's body is read, and leave once its answer has been sent."""
        self.check_open()
        claim = Claim(self.budget.buffer)
        self.in_flight += 1
        try:
            yield claim
        finally:
            claim.close()
            self.in_flight -= 1

    async def predict(
        self, claim: Claim, picture: bytes, encode: Callable[[Answer], bytes], options: Options
    ) -> bytes:
        """The encoded answer takes the place of `picture` in `claim`."""
        predictor = self.predictor

        def answer(job: Job) -> bytes:
            job.reserve(size)
            return encode(predictor.postprocess(room.rows[0], prepared, replace(options, check=job.check)))

        try:
            async with self.budget.tensors.room(1) as room:
                prepared = await self.workers.run(lambda job: predictor.preprocess(picture, job.reserve))
                await self._run(prepared.array[None], room)
                if size := predictor.task.answer_bytes(room.rows[0], self.info, prepared.placement):
                    content = await self.workers.run(answer)
                else:
                    content = encode(predictor.postprocess(room.rows[0], prepared, options))
        except PictureError as error:
            raise RequestError(422 if isinstance(error, LimitError) else 400, str(error)) from None
        except ServingError as error:
            raise RequestError(500, str(error)) from None
        claim.answer(len(content), in_place_of=len(picture))
        return content

    @asynccontextmanager
    async def infer(self, inputs: Batch) -> AsyncIterator[list[Row]]:
        """The outputs for one batch at most. They count only inside the block, which must not nest."""
        async with self.budget.tensors.room(len(inputs)) as room:
            await self._run(inputs, room)
            yield room.rows

    async def _run(self, inputs: Batch, room: Room) -> None:
        futures = self.batcher.submit(inputs)
        try:
            for future in futures:
                self.budget.tensors.fill(room, await asyncio.wrap_future(future), inputs[0].nbytes)
        finally:
            for future in futures:
                future.cancel()

    def _check_room(self, places: int) -> None:
        if self.queued + places > self.config.max_queue:
            raise RequestError(429, f"The queue is full ({self.config.max_queue} places). Try again shortly.")

    def _observe_batch(self, size: int, seconds: float) -> None:
        self.metrics.batch_size.observe(size)
        self.metrics.batch_seconds.observe(seconds)
