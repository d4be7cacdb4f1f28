"""A worker's `Service`. Its model and its metrics are in the model's process."""

import asyncio
import itertools
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.server.batcher import settle
from torchcrate.serving.server.config import Config
from torchcrate.serving.server.ledger import Ledger
from torchcrate.serving.server.service import Service
from torchcrate.serving.server.workers.arena import Arena, Slot
from torchcrate.serving.server.workers.link import Link


@dataclass(frozen=True)
class Start:
    """A worker's first message. `listener`, `ledger` and `arena` are descriptors that it has inherited."""

    folder: ModelFolder
    config: Config
    threads: int
    workers: int
    number: int
    listener: int
    ledger: int
    arena: int


class WorkerService(Service):
    def __init__(self, start: Start, link: Link) -> None:
        ledger = Ledger(start.workers, start.number, start.ledger)
        super().__init__(start.folder.info, start.config, start.threads, start.folder.path, ledger)
        self._link, self._arena = link, Arena(start.arena)
        self._keys = itertools.count()
        self._asked: dict[int, tuple[Future[Any], Slot | None]] = {}

    def submit(self, inputs: Batch) -> list[Future[Row]]:
        jobs, futures = [], []
        for row in inputs:
            key, future = self._ask(slot := self._arena.put(row))
            future.add_done_callback(partial(self._pass_on_cancel, key))
            jobs.append((key, slot or row))
            futures.append(future)
        self._link.send("run", jobs)
        return futures

    def record(self, route: str, status: int, seconds: float) -> None:
        self._link.send("record", route, status, seconds, urgent=False)

    async def scrape(self, accept: str) -> tuple[bytes, str]:
        key, future = self._ask()
        self._link.send("scrape", key, accept)
        scraped: tuple[bytes, str] = await asyncio.wrap_future(future)
        return scraped

    def answered(self, key: int, outcome: object) -> None:
        """From any thread. Even a cancelled job gets an answer, and until then its slot may be read."""
        future, slot = self._asked.pop(key)
        if slot:
            self._arena.free(slot)
        settle(future, outcome)

    def _ask(self, slot: Slot | None = None) -> tuple[int, Future[Any]]:
        key = next(self._keys)
        self._asked[key] = Future(), slot
        return key, self._asked[key][0]

    def _pass_on_cancel(self, key: int, future: Future[Row]) -> None:
        if future.cancelled():
            self._link.send("cancel", key)
