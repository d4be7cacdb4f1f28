"""Holds the request queue and runs preprocessing, inference and postprocessing, for any transport."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path

from torchcrate.preprocessing.errors import LimitError, PictureError
from torchcrate.serving import logs
from torchcrate.serving.errors import HookError, RequestError, ServingError
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.server import memory
from torchcrate.serving.server.batcher import Batcher
from torchcrate.serving.server.config import Config
from torchcrate.serving.server.ledger import Ledger
from torchcrate.serving.server.memory_budget import Budget, Claim, Reservation
from torchcrate.serving.server.metrics import Metrics
from torchcrate.serving.server.thread_pool import PoolJob, ThreadPool
from torchcrate.serving.tasks.base import Answer, Options

_WATCH_SECONDS = 1
_HOOK_HANGS = "A hook hangs. The server needs a restart."


class Service:
    """Use it from the event loop only, except for `batcher`."""

    def __init__(
        self,
        info: ModelInfo,
        config: Config,
        threads: int,
        path: Path | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        """`path` is the model folder, which holds any hooks. `ledger` is shared with any other processes."""
        self.ledger = ledger = ledger or Ledger()
        self.info = info
        self.config = config
        self.threads = threads
        self.name = config.served_name or info.name
        self.digest = f"sha256:{info.weights.sha256}"
        self.predictor = Predictor(info, config.limits, path)
        row_bytes = memory.input_bytes(info.recipe.shape) + memory.output_bytes(info)
        self.budget = Budget(memory.Shares.of(config, info.batch_size, row_bytes), row_bytes, ledger)
        self.metrics = Metrics(self.budget)
        self.pool = ThreadPool(threads, self.budget.scratch)
        self.batcher = Batcher(
            info.batch_size,
            self.metrics.observe_batch,
            config.inference_timeout,
            self.predictor.stack,
            ledger.fault,
        )
        # Requests for the model, from their headers until their answer is sent.
        self.in_flight = ledger.counts["in_flight"]
        self.queued = ledger.counts["queued"]
        self.metrics.queue_depth.set_function(lambda: self.queued.total)
        self.metrics.ready.set_function(lambda: self.status == "ready")

    @property
    def device(self) -> str | None:
        """Known once the self-check has passed."""
        return self.ledger.device.get()

    @property
    def draining(self) -> bool:
        return self.ledger.draining.get()

    @property
    def fault(self) -> str | None:
        return self.ledger.fault.get()

    @property
    def status(self) -> str:
        if fault := self.fault:
            return fault
        if self.draining:
            return "stopping"
        return "ready" if self.device else "starting"

    def submit(self, inputs: Batch) -> list[Future[Row]]:
        return self.batcher.submit(inputs)

    def record(self, route: str, status: int, seconds: float) -> None:
        self.metrics.requests.labels(route, status).inc()
        self.metrics.latency.labels(route).observe(seconds)

    async def scrape(self, accept: str) -> tuple[bytes, str]:
        return self.metrics.encoded(accept)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(min(self._check_time(), _WATCH_SECONDS))

    def _check_time(self) -> float:
        """Fail a model or a hook that has passed the timeout. Return the seconds until another could have."""
        timeout, longest = self.config.inference_timeout, self.pool.longest_hook()
        if longest and longest[0] >= timeout:
            _, name, job = longest
            reason = f"The {name} hook gave no answer within {timeout:g} s (TORCHCRATE_INFERENCE_TIMEOUT)."
            self.ledger.fault.set_first("hook hung")
            logs.event("hook hung", logging.ERROR, reason=reason)
            self.pool.fail(job, f"{reason} The server needs a restart.", _HOOK_HANGS)
            longest = None
        elif self.fault == "hook hung":  # perhaps in another process, whose memory work here waits for
            self.pool.fail(None, _HOOK_HANGS, _HOOK_HANGS)
        return min(self.batcher.check_time(), timeout - (longest[0] if longest else 0))

    def check_model(self, model: str, version: str = "1") -> None:
        """Kubernetes turns `vit_b_16` into `vit-b-16`, so the separators and the case do not count."""
        given, *own = (re.sub("[-_.]+", "-", name.lower()) for name in (model, self.name, self.info.name))
        if given not in own or version not in ("1", "1.0"):
            raise RequestError(404, f"This server has one model: {self.name!r}, version 1.")

    @contextmanager
    def queue_places(self, places: int, held: int = 0) -> Iterator[None]:
        """Hold `places` in all, of which the request has `held` already."""
        if places > (limit := self.config.max_queue):
            raise RequestError(413, f"A request can hold {limit} pictures at most. Send them in several.")
        if places > held and not self.queued.try_add(places - held, limit):
            raise self._queue_full()
        try:
            yield
        finally:
            self.queued.add(-max(0, places - held))

    @contextmanager
    def request(self) -> Iterator[Claim]:
        """Enter before a request's body is read, and leave once its answer has been sent."""
        # Refuse at once a request that could not be queued now.
        if not (self.device and self.ledger.accepting.get()) or self.fault:
            raise RequestError(503, f"The server is not ready: {self.status}.")
        if self.queued.total >= self.config.max_queue:
            raise self._queue_full()
        claim = Claim(self.budget.buffer)
        self.in_flight.add(1)
        try:
            yield claim
        finally:
            claim.close()
            self.in_flight.add(-1)

    async def predict(
        self,
        claim: Claim,
        picture: bytes,
        encode: Callable[[Answer], bytes] | None,
        options: Options,
        keep: Callable[[Row], Awaitable[None]] | None = None,
    ) -> bytes:
        """The encoded answer takes the place of `picture` in `claim`. Without `encode` it is empty.

        `keep` may copy the model's outputs, before a hook can change them.
        """
        predictor = self.predictor

        def answer(job: PoolJob) -> bytes:
            assert encode
            job.reserve(size)
            stoppable = replace(options, check=job.check)
            return encode(predictor.postprocess(reserved.rows[0], prepared, stoppable, timed=job.timed))

        try:
            async with self.budget.tensors.reserve(1) as reserved:
                prepared = await self.pool.run(
                    lambda job: predictor.preprocess(picture, job.reserve, timed=job.timed)
                )
                await self._run(prepared.array[None], reserved)
                if keep:
                    await keep(reserved.rows[0])
                if encode is None:
                    content = b""
                elif size := predictor.answer_bytes(reserved.rows[0], prepared):
                    content = await self.pool.run(answer)
                else:
                    content = encode(predictor.postprocess(reserved.rows[0], prepared, options))
        except PictureError as error:
            raise RequestError(422 if isinstance(error, LimitError) else 400, str(error)) from None
        except ServingError as error:
            if isinstance(error, HookError):
                logs.seldom("hook failed", reason=str(error))
            raise RequestError(500, str(error)) from None
        claim.add_answer(len(content), in_place_of=len(picture))
        return content

    @asynccontextmanager
    async def infer(self, inputs: Batch) -> AsyncIterator[list[Row]]:
        """The outputs for one batch at most. They count only inside the block, which must not nest."""
        async with self.budget.tensors.reserve(len(inputs)) as reserved:
            await self._run(inputs, reserved)
            yield reserved.rows

    async def _run(self, inputs: Batch, reserved: Reservation) -> None:
        futures = self.submit(inputs)
        try:
            for future in futures:
                self.budget.tensors.fill(reserved, await asyncio.wrap_future(future), inputs[0].nbytes)
        finally:
            for future in futures:
                future.cancel()

    def _queue_full(self) -> RequestError:
        return RequestError(429, f"The queue is full ({self.config.max_queue} places). Try again shortly.")
