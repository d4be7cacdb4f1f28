"""Starts and stops the server: listen, load and check the model, serve, drain."""

import asyncio
import gc
import logging
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from torchcrate.serving import logs, runtimes, watchdog
from torchcrate.serving.checks import startup
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.server.service import Service

# After the signal, a client with an open connection has this long to be told to close it.
_GRACE_SECONDS = 1
# After the drain's deadline, for the refusals to go out.
_REFUSAL_SECONDS = 1


class Transport(Protocol):
    """A protocol over which clients reach the `Service`."""

    should_exit: bool

    async def serve_clients(self) -> None:
        """Return once `should_exit` is set and the clients have read their answers."""

    def has_clients(self) -> bool: ...

    async def prepare(self, speed_ups: Sequence[str]) -> None:
        """The model has passed its check with these. The server turns ready once this returns."""
        return


class Server:
    def __init__(self, folder: ModelFolder, service: Service, on_ready: Callable[[str], None]) -> None:
        """`on_ready` is given the device."""
        self._folder, self._service, self._config, self._on_ready = folder, service, service.config, on_ready
        self._stop = asyncio.Event()
        self._hurry = False
        self._failure: BaseException | None = None
        self._started = time.monotonic()
        self._loading = threading.Lock()
        self._passed: list[tuple[str, ...]] = []  # each instance's speed-ups
        self._all_checked = threading.Barrier(service.config.instances)

    async def run(self, transports: Sequence[Transport]) -> None:
        """Return after SIGTERM or Ctrl-C, or raise what kept the model from starting."""
        loop, service = asyncio.get_running_loop(), self._service
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_signal, number)
        serving = asyncio.gather(*(transport.serve_clients() for transport in transports))
        serving.add_done_callback(lambda _: self._stop.set())
        for _ in range(self._config.instances):
            threading.Thread(
                target=self._run_model, args=[loop, transports], name="model", daemon=True
            ).start()
        watching = asyncio.create_task(service.watch())
        await self._stop.wait()
        draining = asyncio.create_task(self._drain(transports, serving))
        seconds = self._config.drain_timeout
        await asyncio.wait([draining], timeout=seconds)
        if not draining.done():
            logs.event(
                "drain timed out", logging.WARNING, seconds=seconds, unfinished=service.in_flight.total
            )
            service.batcher.abandon("The server stopped before the model had answered. Try again.")
            await asyncio.wait([draining], timeout=_REFUSAL_SECONDS)
        if draining.done():
            draining.result()
        watching.cancel()
        service.batcher.close()
        if self._failure:
            raise self._failure

    def _on_signal(self, number: int) -> None:
        self._hurry = self._stop.is_set() and number == signal.SIGINT
        self._service.ledger.draining.set(True)
        self._stop.set()

    async def _drain(self, transports: Sequence[Transport], serving: asyncio.Future[list[None]]) -> None:
        """Go on listening until the end, so that probes see an unready server rather than a dead one."""
        service = self._service
        if service.device and not self._failure:
            logs.event("stopping", queued=service.queued.total)
            ends = time.monotonic() + _GRACE_SECONDS
            await self._wait_while(
                lambda: time.monotonic() < ends and any(one.has_clients() for one in transports)
            )
            service.ledger.accepting.set(False)
            await self._wait_while(lambda: service.in_flight.total)
        for transport in transports:
            transport.should_exit = True
        await self._wait_while(lambda: not serving.done())
        if serving.done():
            serving.result()

    async def _wait_while(self, condition: Callable[[], object]) -> None:
        while condition() and not self._hurry:
            await asyncio.sleep(0.02)

    def _run_model(self, loop: asyncio.AbstractEventLoop, transports: Sequence[Transport]) -> None:
        """One thread loads, warms and runs an instance: torch keeps thread pools and CUDA state by thread.

        Instances share nothing, since a model may keep state between its layers.
        """
        folder, config = self._folder, self._config
        threads = config.threads_per_instance(self._service.threads)

        def fail(error: BaseException) -> None:
            self._failure, self._hurry = error, True
            loop.call_soon_threadsafe(self._stop.set)

        try:
            # A check changes torch's settings for the whole process.
            with self._loading, watchdog.watching(config.inference_timeout, fail):
                model = runtimes.load(folder, config.device or folder.info.device, threads)
                proven = startup.prove(model, folder, self._service.batcher.sizes, config.speed_ups)
                del model  # a speed-up may have copied the weights
            self._passed.append(proven.speed_ups)
            if self._all_checked.wait() == 0:
                # Some change the input, which any instance may get.
                common = tuple(name for name in proven.speed_ups if all(name in one for one in self._passed))
                turning = self._turn_ready(replace(proven, speed_ups=common), transports)
                asyncio.run_coroutine_threadsafe(turning, loop).result()
            self._service.batcher.run(proven.model)
        except BaseException as error:
            fail(error)

    async def _turn_ready(self, proven: startup.Proven, transports: Sequence[Transport]) -> None:
        for transport in transports:
            await transport.prepare(proven.speed_ups)
        info, model = self._folder.info, proven.model
        labels: dict[str, Any] = {
            "model": self._service.name,
            "weights": self._service.digest,
            "device": model.device,
            "device_name": model.device_name,
            "format": info.format,
            "precision": info.precision,
            "speed_ups": ",".join(proven.speed_ups),
        }
        gc.collect()
        gc.freeze()  # or each full collection would stall requests to scan all of torch's objects
        self._service.predictor.use(proven.speed_ups)
        self._service.metrics.model.info(labels)
        self._service.ledger.device.set(model.device)
        logs.event(
            "ready",
            **labels,
            threads=self._service.threads,
            instances=self._config.instances,
            workers=self._config.workers,
            batch_sizes=self._service.batcher.sizes,
            check_error=proven.verdict.error,
            seconds=round(time.monotonic() - self._started, 2),
        )
        self._on_ready(model.device)
