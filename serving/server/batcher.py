"""Dynamic batching: what arrives while the model is busy forms its next batch. There is no timer."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import TypeVar

import numpy as np

from torchcrate.serving import logs
from torchcrate.serving.errors import RequestError, last_line
from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.runtimes.base import Model
from torchcrate.serving.server.ledger import Flag, Ledger

_Outcome = TypeVar("_Outcome")
_Job = tuple[Batch, Future[Row]]
_IDLE_CHECK_SECONDS = 5
_DEVICE_LOST = "device lost"


def batch_sizes(largest: int) -> list[int]:
    """The only sizes that are run. Each new shape costs a warm-up, so there are few."""
    return sorted({largest, *(2**power for power in range(largest.bit_length()))})


class Batcher:
    """Any thread may `submit`; each instance of the model calls `run` on a thread of its own."""

    def __init__(
        self,
        largest: int,
        observe: Callable[[int, float], None],
        timeout: float = 120,
        stack: Callable[[list[Batch]], Batch] = np.stack,
        fault: Flag[str | None] | None = None,
    ) -> None:
        self.sizes = batch_sizes(largest)
        self._fault = fault or Ledger().fault
        self._observe, self._stack = observe, stack
        self._waiting: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._timeout = timeout
        self._refusal: str | None = None  # once set, the answer to all work that has not begun
        self._running: dict[int, tuple[float, list[_Job]]] = {}  # each thread's deadline and batch

    @property
    def fault(self) -> str | None:
        """Why the model can answer no more, until the server is restarted."""
        return self._fault.get()

    def submit(self, inputs: Iterable[Batch]) -> list[Future[Row]]:
        """A future for each row of `inputs`. Cancelling one before its turn drops the work."""
        jobs: list[_Job] = [(row, Future()) for row in inputs]
        with self._changed:
            self._waiting.extend(jobs)
            self._changed.notify(len(jobs))
        futures = [future for _, future in jobs]
        for future in futures:
            future.add_done_callback(self._forget)
        if self._refusal:
            self._refuse_waiting(self._refusal)
        return futures

    def check_time(self) -> float:
        """Fail the runs that have passed the timeout. Return the seconds until another could have."""
        with self._changed:
            now = time.monotonic()
            late = [thread for thread, (deadline, _) in self._running.items() if deadline <= now]
            batches = [self._running.pop(thread)[1] for thread in late]
            next_deadline = min((when for when, _ in self._running.values()), default=now + self._timeout)
        for jobs in batches:
            # A thread cannot be stopped, and it may hold the device, so the other instances stop too.
            self._fault.set_first("model hung")
            limit = f"{self._timeout:g} s (TORCHCRATE_INFERENCE_TIMEOUT)"
            logs.event("model hung", logging.ERROR, batch_size=len(jobs), reason=f"No answer within {limit}.")
            self._refuse_waiting("The model hangs. The server needs a restart.")
            _fail(jobs, 500, f"The model gave no answer within {limit}. The server needs a restart.")
        return next_deadline - now

    def abandon(self, reason: str) -> None:
        """Fail all work, begun or not, and any that comes later."""
        self._refuse_waiting(reason)
        with self._changed:
            jobs = [job for _, batch in self._running.values() for job in batch]
        _fail(jobs, 503, reason)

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
                with self._timed([]):
                    self._check_device(model)

    def _refuse_waiting(self, reason: str) -> None:
        with self._changed:
            self._refusal = reason
            jobs, self._waiting = self._waiting, deque()
        _fail(jobs, 503, reason)

    @contextmanager
    def _timed(self, jobs: list[_Job]) -> Iterator[None]:
        with self._changed:
            self._running[threading.get_ident()] = (time.monotonic() + self._timeout, jobs)
        try:
            yield
        finally:
            with self._changed:
                self._running.pop(threading.get_ident(), None)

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
        for _, future in jobs:
            future.set_running_or_notify_cancel()
        outcomes = self._outcomes(model, [row for row, _ in jobs], jobs)
        for (_, future), outcome in zip(jobs, outcomes, strict=True):
            settle(future, outcome)

    def _outcomes(self, model: Model, inputs: list[Batch], jobs: list[_Job]) -> list[Row | RequestError]:
        """`jobs` are those that fail if this run hangs."""
        lost = self.fault == _DEVICE_LOST
        if refusal := "The GPU was lost. The server needs a restart." if lost else self._refusal:
            return [RequestError(503, refusal) for _ in inputs]
        started = time.perf_counter()
        with self._timed(jobs):
            try:
                rows = model.run(self._stack(inputs))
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
        return [outcome for row in inputs for outcome in self._outcomes(model, [row], jobs)]

    def _check_device(self, model: Model) -> None:
        if self.fault != _DEVICE_LOST and not model.healthy():
            self._fault.set(_DEVICE_LOST)
            logs.event(_DEVICE_LOST, logging.ERROR, device=model.device_name)


def _fail(jobs: Iterable[_Job], status: int, message: str) -> None:
    for _, future in jobs:
        settle(future, RequestError(status, message))


def settle(future: Future[_Outcome], outcome: _Outcome | RequestError) -> None:
    """The first outcome stands: the job may have been cancelled, or given up while it ran."""
    with suppress(InvalidStateError):
        if isinstance(outcome, RequestError):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
