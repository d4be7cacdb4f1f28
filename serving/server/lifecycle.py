"""Starts and stops the server: listen, load and check the model, serve, drain."""

import asyncio
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import uvicorn

from torchcrate.serving import logs, runtimes
from torchcrate.serving.checks import startup
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.server.config import Config
from torchcrate.serving.server.http.app import make_app
from torchcrate.serving.server.http.connection import connection_class
from torchcrate.serving.server.service import Service

# Longer than load balancers keep an idle connection, or they would send requests into a closing one.
_KEEP_ALIVE_SECONDS = 75
# After the signal, a client with an open connection has this long to be told `Connection: close`.
_GRACE_SECONDS = 1
# After the drain's deadline, for the refusals to go out.
_REFUSAL_SECONDS = 1


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """uvicorn would stop listening at once, and end by the signal rather than with status 0."""
        return nullcontext()


class Server:
    def __init__(
        self, folder: ModelFolder, config: Config, threads: int, on_ready: Callable[[str], None]
    ) -> None:
        """`on_ready` is given the device."""
        self._folder, self._config, self._threads, self._on_ready = folder, config, threads, on_ready
        self._service = Service(folder.info, config, threads)
        self._stop = asyncio.Event()
        self._hurry = False
        self._failure: BaseException | None = None
        self._started = time.monotonic()
        self._loading = threading.Lock()
        self._all_checked = threading.Barrier(config.instances)
        self._http = _Uvicorn(
            uvicorn.Config(
                make_app(self._service),
                http=connection_class(config.upload_timeout),
                interface="asgi3",
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )

    async def run(self, listener: socket.socket) -> None:
        """Return after SIGTERM or Ctrl-C, or raise what kept the model from starting."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_signal, number)
        serving = asyncio.create_task(self._http.serve([listener]))
        serving.add_done_callback(lambda _: self._stop.set())
        for _ in range(self._config.instances):
            threading.Thread(target=self._run_model, args=[loop], name="model", daemon=True).start()
        watching = asyncio.create_task(self._watch_model())
        await self._stop.wait()
        draining = asyncio.create_task(self._drain(serving))
        if not (await asyncio.wait([draining], timeout=self._config.drain_timeout))[0]:
            self._give_up()
            await asyncio.wait([draining], timeout=_REFUSAL_SECONDS)
        if draining.done():
            draining.result()
        watching.cancel()
        self._service.batcher.close()
        if self._failure:
            raise self._failure

    def _on_signal(self, number: int) -> None:
        self._hurry = self._stop.is_set() and number == signal.SIGINT
        self._service.draining = True
        self._stop.set()

    async def _watch_model(self) -> None:
        while True:
            await asyncio.sleep(self._service.batcher.check_time())

    def _give_up(self) -> None:
        logs.event(
            "drain timed out",
            logging.WARNING,
            seconds=self._config.drain_timeout,
            unfinished=self._service.in_flight,
        )
        self._service.batcher.abandon("The server stopped before the model had answered. Try again.")

    async def _drain(self, serving: asyncio.Task[None]) -> None:
        """Go on listening until the end, so that probes see an unready server rather than a dead one."""
        service, state = self._service, self._http.server_state
        if service.device and not self._failure:
            logs.event("stopping", queued=service.queued)
            grace_ends = time.monotonic() + _GRACE_SECONDS
            await self._wait_while(lambda: state.connections and time.monotonic() < grace_ends)
            service.accepting = False
            await self._wait_while(lambda: service.in_flight)
        self._http.should_exit = True
        # uvicorn waits for the answers that clients are still reading.
        await self._wait_while(lambda: not serving.done())
        if serving.done():
            serving.result()

    async def _wait_while(self, condition: Callable[[], object]) -> None:
        while condition() and not self._hurry:
            await asyncio.sleep(0.02)

    def _run_model(self, loop: asyncio.AbstractEventLoop) -> None:
        """One thread loads, warms and runs an instance: torch keeps thread pools and CUDA state by thread.

        Instances share nothing, since a model may keep state between its layers.
        """
        folder, config = self._folder, self._config
        threads = config.threads_per_instance(self._threads)
        try:
            with self._loading:  # a check changes torch's settings for the whole process
                model = runtimes.load(folder, config.device or folder.info.device, threads)
                proven = startup.prove(model, folder, self._service.batcher.sizes, config.speed_ups)
                del model  # a speed-up may have copied the weights
            if self._all_checked.wait() == 0:
                loop.call_soon_threadsafe(self._turn_ready, proven)
            self._service.batcher.run(proven.model)
        except BaseException as error:
            self._failure, self._hurry = error, True
            loop.call_soon_threadsafe(self._stop.set)

    def _turn_ready(self, proven: startup.Proven) -> None:
        info, model = self._folder.info, proven.model
        labels: dict[str, Any] = {
            "model": self._service.name,
            "weights": f"sha256:{info.weights.sha256}",
            "device": model.device,
            "device_name": model.device_name,
            "format": info.format,
            "precision": info.precision,
            "speed_ups": ",".join(proven.speed_ups),
        }
        self._service.metrics.model.info(labels)
        self._service.device = model.device
        logs.event(
            "ready",
            **labels,
            threads=self._threads,
            instances=self._config.instances,
            batch_sizes=self._service.batcher.sizes,
            check_error=proven.verdict.error,
            seconds=round(time.monotonic() - self._started, 2),
        )
        self._on_ready(model.device)
