"""What one worker asks of the model's process: runs of the model, and the metrics."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.server.service import Service
from torchcrate.serving.server.workers.arena import Arena, Slot
from torchcrate.serving.server.workers.link import Link


class Jobs:
    def __init__(self, service: Service, link: Link, arena: Arena) -> None:
        self._service, self._link, self._arena = service, link, arena
        self._unanswered: dict[int, Future[Row]] = {}

    def handle(self, name: str, *arguments: object) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "run": self._run,
            "cancel": self._cancel,
            "record": self._service.record,
            "scrape": self._scrape,
        }
        handlers[name](*arguments)

    def cancel_all(self) -> None:
        for key in list(self._unanswered):
            self._cancel(key)

    def _run(self, jobs: list[tuple[int, Slot | Batch]]) -> None:
        """An input that did not fit in the arena comes in the message itself."""
        inputs = [self._arena.view(given) if isinstance(given, tuple) else given for _, given in jobs]
        for (key, _), future in zip(jobs, self._service.batcher.submit(inputs), strict=True):
            self._unanswered[key] = future
            future.add_done_callback(partial(self._answer, key))

    def _cancel(self, key: int) -> None:
        if future := self._unanswered.get(key):
            future.cancel()

    def _answer(self, key: int, future: Future[Row]) -> None:
        del self._unanswered[key]
        self._link.send(
            "answered", key, None if future.cancelled() else future.exception() or future.result()
        )

    def _scrape(self, key: int, accept: str) -> None:
        self._link.send("answered", key, self._service.metrics.encoded(accept))
