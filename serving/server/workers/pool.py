"""Starts the workers and replaces those that end. To the model's process, they are its one transport."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from torchcrate.serving import logs
from torchcrate.serving.errors import ConfigError, ServingError, last_line
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.server.config import Config
from torchcrate.serving.server.ledger import Ledger
from torchcrate.serving.server.listener import grpc_port_error, listen
from torchcrate.serving.server.memory import ARENA_BYTES
from torchcrate.serving.server.service import Service
from torchcrate.serving.server.workers import heartbeat
from torchcrate.serving.server.workers.arena import Arena, shared_memory
from torchcrate.serving.server.workers.jobs import Jobs
from torchcrate.serving.server.workers.link import Link
from torchcrate.serving.server.workers.service import Start

_RETRY_SECONDS = 1
_POLL_SECONDS = 0.02


class WorkerPool:
    """`service` is that of the model's process, which serves no client itself."""

    def __init__(
        self, folder: ModelFolder, config: Config, threads: int, count: int, listener: socket.socket
    ) -> None:
        if sys.platform != "linux":
            raise ConfigError("Several workers need Linux. Set TORCHCRATE_WORKERS=1, or run the image.")
        ledger = shared_memory(Ledger.size(count))
        self.service = Service(folder.info, config, threads, folder.path, Ledger(count, 0, ledger))
        self.should_exit = False
        # Twice its share of the threads, since clients do not load all workers alike.
        own_threads = min(threads, -(-2 * threads // count))
        config = replace(config, grpc_port=_free_grpc_port(config, listener))
        self._start = Start(folder, config, own_threads, count, 0, listener.fileno(), ledger, -1)
        self._links: dict[int, Link] = {}
        self._started: set[int] = set()
        self._frozen: set[Link] = set()
        self._speed_ups: Sequence[str] = ()
        self._lock = threading.Lock()  # so that a new worker misses no message to all
        self._failure: ServingError | None = None

    async def serve_clients(self) -> None:
        threads = [
            threading.Thread(target=self._supervise, args=[number], name="supervisor", daemon=True)
            for number in range(1, self._start.workers + 1)
        ]
        for thread in threads:
            thread.start()
        while not self.should_exit:
            if self._failure:
                raise self._failure
            await asyncio.sleep(0.1)
        self._tell_all("exit")
        while any(thread.is_alive() for thread in threads):
            await asyncio.sleep(_POLL_SECONDS)

    def has_clients(self) -> bool:
        return True  # it cannot see them

    async def prepare(self, speed_ups: Sequence[str]) -> None:
        """Return once every worker serves."""
        self._speed_ups = speed_ups
        self._tell_all("use", speed_ups)
        while len(self._started) < self._start.workers:
            await asyncio.sleep(_POLL_SECONDS)
        # Only now, since loading a model can freeze this process for long.
        self._watching = asyncio.create_task(self._end_frozen())

    async def _end_frozen(self) -> None:
        """The others would pass the probes, while such a worker kept its clients and its memory."""
        async for number in heartbeat.frozen(self.service, self._started):
            self._frozen.add(link := self._links[number])
            link.close()

    def _tell_all(self, *message: object) -> None:
        with self._lock:
            for link in self._links.values():
                link.send(*message)

    def _supervise(self, number: int) -> None:
        # A worker inherits this, and takes no signal until it has its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
        while not self.should_exit:
            began = time.monotonic()
            try:
                reason = self._run(number)
            except Exception as error:
                reason = f"A worker could not be run: {last_line(error)}."
            self.service.ledger.clear(number)
            if self.should_exit:
                return
            if number not in self._started:
                self._failure = ServingError(reason)
                return
            logs.event("worker ended", logging.WARNING, worker=number, reason=reason)
            self.service.metrics.worker_restarts.inc()
            time.sleep(max(0, began + _RETRY_SECONDS - time.monotonic()))

    def _run(self, number: int) -> str:
        """One worker's life. Returns why it ended."""
        process, link, arena = self._spawn(number)
        jobs = Jobs(self.service, link, arena)
        self.service.metrics.worker_pids.add(process.pid)
        try:
            for name, *arguments in link.messages():
                if name == "ended":
                    return str(arguments[0])
                if name == "started":
                    self._started.add(number)
                else:
                    jobs.handle(name, *arguments)
            if link in self._frozen:
                self._frozen.remove(link)
                return f"A worker {heartbeat.silence(self.service)}. A hook can do that."
        finally:
            process.kill()
            status = process.wait()
            self.service.metrics.worker_pids.discard(process.pid)
            jobs.cancel_all()
        if status >= 0:
            return f"A worker exited with status {status}."
        hint = " The kernel does that when memory runs out." if status == -signal.SIGKILL else ""
        return f"A worker was killed by signal {-status}.{hint}"

    def _spawn(self, number: int) -> tuple["subprocess.Popen[bytes]", Link, Arena]:
        ours, theirs = socket.socketpair()
        start = replace(self._start, number=number, arena=shared_memory(ARENA_BYTES))
        try:
            arena = Arena(start.arena)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.main", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), start.listener, start.ledger, start.arena],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        finally:
            theirs.close()
            os.close(start.arena)
        with self._lock:
            link = self._links[number] = Link(ours)
            link.send("start", start)
            link.send("use", self._speed_ups)
            if self.should_exit:
                link.send("exit")
        return process, link, arena


def _free_grpc_port(config: Config, listener: socket.socket) -> int | None:
    """The workers share the port, so they could not tell that another server has it too."""
    if config.grpc_port is None:
        return None
    host = listener.getsockname()[0]
    try:
        with listen(host, config.grpc_port) as trial:
            return int(trial.getsockname()[1])
    except ConfigError as error:
        raise grpc_port_error(host, config.grpc_port) from error
