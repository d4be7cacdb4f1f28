"""Answers a stream of files in order: threads decode and postprocess while the model runs a batch."""

import errno
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from torchcrate.preprocessing.errors import PictureError
from torchcrate.preprocessing.pipeline import Prepared
from torchcrate.serving import watchdog
from torchcrate.serving.errors import DeviceError, ServingError, last_line
from torchcrate.serving.outputs import Row
from torchcrate.serving.predict.files import Entry, Skipped
from torchcrate.serving.predictor import Predictor, Result
from torchcrate.serving.runtimes.base import Model
from torchcrate.serving.server.memory_budget import Scratch
from torchcrate.serving.tasks.base import Options

# Files that are no pictures wait behind an unfinished batch, to keep the order. This bounds them.
_MOST_WAITING = 1000
# Unlike a network file system's errors, these would come again.
_LASTING = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG)


@dataclass
class Outcome:
    """One file on its way. It ends skipped, with an error, or with a result."""

    entry: Entry
    data: bytes = b""  # kept for a named picture, which may be drawn on
    prepared: Prepared | None = None
    row: Row | None = None
    result: Result = None
    skipped: str | None = None
    error: str | None = None
    model_failed: bool = False
    bad_file: bool = False  # the error is the file's own, so another run would meet it too


Step = Callable[[Outcome, Callable[[int], None]], None]  # may reserve memory, once


@dataclass(frozen=True)
class Batches:
    predictor: Predictor
    model: Model
    size: int  # the model is given this many pictures or one: the shapes that were checked
    options: Options
    threads: int
    scratch: Scratch

    def answer(self, entries: Iterable[Entry]) -> Iterator[Outcome]:
        pool = ThreadPoolExecutor(self.threads, thread_name_prefix="pool")
        try:
            decoded = self._ahead(pool, self._decode, map(Outcome, entries), 2 * max(self.size, self.threads))
            yield from self._ahead(pool, self._finish, self._in_batches(decoded), self.size + self.threads)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _decode(self, item: Outcome, reserve: Callable[[int], None]) -> None:
        data = item.entry.read(self.scratch.size)
        item.prepared = self.predictor.preprocess(data, reserve)
        item.data = data if item.entry.named else b""

    def _finish(self, item: Outcome, reserve: Callable[[int], None]) -> None:
        row, prepared, item.row, item.prepared = item.row, item.prepared, None, None
        if row is not None and prepared:
            reserve(self.predictor.answer_bytes(row, prepared))
            item.result = self.predictor.postprocess(row, prepared, self.options)

    def _in_batches(self, items: Iterable[Outcome]) -> Iterator[Outcome]:
        waiting: list[Outcome] = []
        batch: list[Outcome] = []
        for item in items:
            waiting.append(item)
            if item.prepared:
                batch.append(item)
            if len(batch) in (0, self.size) or len(waiting) > self.size + _MOST_WAITING:
                self._run(batch)
                yield from waiting
                waiting, batch = [], []
        self._run(batch)
        yield from waiting

    def _run(self, batch: Sequence[Outcome]) -> None:
        if len(batch) == self.size > 1 and self._failure(batch) is None:
            return
        # One at a time, which also finds the picture that a batch failed on.
        for item in batch:
            if failure := self._failure([item]):
                item.error, item.model_failed = failure, True

    def _failure(self, batch: Sequence[Outcome]) -> str | None:
        """Give each picture its row, or say why not."""
        try:
            rows = self.model.run(
                self.predictor.stack([item.prepared.array for item in batch if item.prepared])
            )
        except Exception as error:  # each runtime has its own kinds
            if not self.model.healthy():
                raise DeviceError(f"{self.model.device_name} was lost: {last_line(error)}.") from error
            return f"The model failed on {batch[0].entry.path}: {last_line(error)}."
        for item, row in zip(batch, rows, strict=True):
            item.row = row
        return None

    def _ahead(
        self, pool: ThreadPoolExecutor, step: Step, items: Iterable[Outcome], count: int
    ) -> Iterator[Outcome]:
        """Like `pool.map`, which would take in all the items at once."""
        begun: deque[Future[Outcome]] = deque()
        for item in items:
            begun.append(pool.submit(self._attempt, step, item))
            if len(begun) > count:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()

    def _attempt(self, step: Step, item: Outcome) -> Outcome:
        def reserve(size: int) -> None:
            # Work that needs more than there is runs alone.
            if size := min(size, self.scratch.size):
                self.scratch.take(size, lambda: None)
                held.callback(self.scratch.release, size)

        watchdog.picture.set(item.entry.path)
        try:
            with ExitStack() as held:
                step(item, reserve)
        except Skipped as kind:
            item.skipped = str(kind)
        except PictureError as error:
            item.error, item.bad_file = str(error), True
        except OSError as error:
            item.error = f"This cannot be read: {error.strerror or last_line(error)}."
            item.bad_file = error.errno in _LASTING
        except ServingError as error:
            item.error = str(error)
        return item
