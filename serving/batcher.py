"""Dynamic batching: what arrives while the model is busy forms its next batch. There is no timer."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from torchcrate.serving import logs
from torchcrate.serving.backends.base import Batch, Model, Row
from torchcrate.serving.errors import RequestError, last_line

_Job = tuple[Batch, Future[Row]]
_IDLE_CHECK_SECONDS = 5


def batch_sizes(largest: int) -> list[int]:
    """The only sizes that are run. Each new shape costs a warm-up, so there are few."""
    return sorted({largest, *(2**power for power in range(largest.bit_length()))})


class Batcher:
    """Any thread may `submit`; each instance of the model calls `run` on a thread of its own."""

    def __init__(self, largest: int, observe: Callable[[int, float], None], timeout: float = 120) -> None:
        self.sizes = batch_sizes(largest)
        self.device_lost = False
        self._observe = observe
        self._waiting: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._closed = False

    @property
    def fault(self) -> str | None:
        """Why the model can answer no more, until the server is restarted."""
        return "device lost" if self.device_lost else None

    def submit(self, inputs: Batch) -> list[Future[Row]]:
        """A future for each row of `inputs`. Cancelling one before its turn drops the work."""
        jobs: list[_Job] = [(row, Future()) for row in inputs]
        with self._changed:
            self._waiting.extend(jobs)
            self._changed.notify(len(jobs))
        futures = [future for _, future in jobs]
        for future in futures:
            future.add_done_callback(self._forget)
        return futures

    def close(self) -> None:
        """`run` returns once nothing waits."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def run(self, model: Model) -> None:
        while self._waiting or not self._closed:
            if jobs := self._take():
                self._answer(model, jobs)
            else:
                self._check_device(model)

    def _forget(self, future: Future[Row]) -> None:
        """Free a cancelled job's input now: its place in the queue has already been given away."""
        if future.cancelled():
            with self._changed:
                self._waiting = deque(job for job in self._waiting if job[1] is not future)

    def _take(self) -> list[_Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed, _IDLE_CHECK_SECONDS)
            size = max((size for size in self.sizes if size <= len(self._waiting)), default=0)
            return [self._waiting.popleft() for _ in range(size)]

    def _answer(self, model: Model, jobs: list[_Job]) -> None:
        # A job cancelled this very moment stays in its batch, which keeps the shape a warm one.
        wanted = [future.set_running_or_notify_cancel() for _, future in jobs]
        outcomes = self._outcomes(model, [row for row, _ in jobs])
        for (_, future), is_wanted, outcome in zip(jobs, wanted, outcomes, strict=True):
            if is_wanted and isinstance(outcome, RequestError):
                future.set_exception(outcome)
            elif is_wanted and isinstance(outcome, dict):
                future.set_result(outcome)

    def _outcomes(self, model: Model, inputs: list[Batch]) -> list[Row | RequestError]:
        if self.device_lost:
            return [RequestError(503, "The GPU was lost. The server needs a restart.") for _ in inputs]
        started = time.perf_counter()
        try:
            rows = model.run(np.stack(inputs))
            if len(rows) != len(inputs):
                raise ValueError(f"it gave {len(rows)} outputs for {len(inputs)} inputs")
        except Exception as error:
            logs.event("model failed", logging.ERROR, error, batch_size=len(inputs))
            self._check_device(model)
            reason = last_line(error)
        else:
            self._observe(len(inputs), time.perf_counter() - started)
            return list(rows)
        if len(inputs) == 1:
            return [RequestError(500, f"The model failed: {reason}.")]
        # One input may be to blame, and it must not fail its neighbours.
        return [outcome for row in inputs for outcome in self._outcomes(model, [row])]

    def _check_device(self, model: Model) -> None:
        if not self.device_lost and not model.healthy():
            self.device_lost = True
            logs.event("device lost", logging.ERROR, device=model.device_name)
