"""Runs two model folders over the same pictures, side by side, and keeps the largest changes."""

import heapq
import json
import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from torchcrate.builder import progress, worker
from torchcrate.builder.compare import replies, results
from torchcrate.builder.compare.replies import Reply
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.image.wheels import user_packages
from torchcrate.builder.image.wheels.indexes import Indexes
from torchcrate.builder.image.wheels.requirements import spelled
from torchcrate.serving.errors import FolderError, ServingError
from torchcrate.serving.folder import INFO_FILE, ModelFolder
from torchcrate.serving.predict import files
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.server.config import Config
from torchcrate.serving.tasks import agreement
from torchcrate.serving.tasks.base import Change


class Judge:
    """Decides whether B's result differs from A's: as their task does, where both give its answer."""

    def __init__(self, a: ModelFolder, b: ModelFolder) -> None:
        one, two = Predictor.of(a), Predictor.of(b)
        same_kind = a.info.task == b.info.task and not (one.reshapes or two.reshapes)
        self.task = one.task if same_kind and one.task.change_measure else None
        self.measure = self.task.change_measure if self.task else results.MEASURE
        # Only a change of precision excuses more than fp32's rounding.
        coarser = max(a.info, b.info, key=agreement.slack).precision
        self.precision = "fp32" if a.info.precision == b.info.precision else coarser
        self._info = replace(a.info, precision=self.precision, labels=a.info.labels or b.info.labels)

    def change(self, new: Any, old: Any) -> Change:
        """With a finding if they differ."""
        if not self.task:
            return results.change(new, old, agreement.slack(self._info))
        change = self.task.change(new, old, self._info)
        words = change.finding or self.task.compare_answers(new, old, self._info)
        return Change(change.amount, words and agreement.without_cause(words))


@dataclass
class Tally:
    """Counts every file, and keeps no more than `limit` of each list."""

    judge: Judge
    limit: int
    devices: tuple[str, str]
    identical: int = 0
    within_tolerance: int = 0
    changed: int = 0
    failed: int = 0  # in both
    bad_files: int = 0  # of those
    skipped: int = 0
    largest_within_tolerance: float = 0
    failures: list[dict[str, str]] = field(default_factory=list)
    _heap: list[tuple[float, int, dict[str, Any]]] = field(default_factory=list)

    @property
    def compared(self) -> int:
        return self.identical + self.within_tolerance + self.changed

    @property
    def changes(self) -> list[dict[str, Any]]:
        """The largest first."""
        return [change for *_, change in sorted(self._heap, reverse=True)]

    def add(self, a: Reply, b: Reply) -> None:
        if a.skipped:
            self.skipped += 1
        elif a.error and b.error:
            self.failed += 1
            self.bad_files += a.bad_file and b.bad_file
            if len(self.failures) < self.limit:
                error = a.error if a.error == b.error else f"A: {a.error} B: {b.error}"
                self.failures.append({**a.name, "error": error})
        elif a.result is None or b.result is None:
            self._keep(a, Change(math.inf, f"only {'A' if a.error else 'B'} fails: {a.error or b.error}"))
        elif a.result == b.result:
            self.identical += 1
        elif (change := self.judge.change(json.loads(b.result), json.loads(a.result))).finding:
            self._keep(a, change)
        else:
            self.within_tolerance += 1
            self.largest_within_tolerance = max(self.largest_within_tolerance, change.amount)

    def _keep(self, reply: Reply, change: Change) -> None:
        self.changed += 1
        entry = {**reply.name, "amount": change.amount, "difference": change.finding}
        push = heapq.heappush if len(self._heap) < self.limit else heapq.heappushpop
        push(self._heap, (change.amount, -self.changed, entry))


def compare(a: ModelFolder, b: ModelFolder, pictures: Path, config: Config, limit: int) -> Tally:
    judge, total = Judge(a, b), sum(1 for _ in files.entries([pictures]))
    nothing = InputError(f"There is no picture in {pictures}, so nothing was compared.", "Check the path.")
    if not total:
        raise nothing
    old, new = (_replies(folder, pictures, config, every_class=bool(judge.task)) for folder in (a, b))
    with closing(old), closing(new), progress.step("Comparing the answers", total, unit="files") as step:
        tally = Tally(judge, limit, (next(old), next(new)))
        for one, two in zip_longest(old, new):
            if not (one and two and (one.path, one.skipped) == (two.path, two.skipped)):
                raise StepError(
                    f"The files in {pictures} changed during the comparison.",
                    "Run it again while nothing writes there.",
                )
            tally.add(one, two)
            step.advance(1)
    if not (tally.compared or tally.failed):
        raise nothing
    return tally


def _replies(
    folder: ModelFolder, pictures: Path, config: Config, every_class: bool
) -> Generator[Any, None, None]:
    """Failures name their folder, since there are two."""
    requirements = tuple(spelled(text, INFO_FILE) for text in folder.info.requirements)
    packages = user_packages.for_this_machine(
        requirements, Indexes(), user_packages.exported_with(folder.info)
    )
    try:
        yield from worker.stream(
            f"{replies.__name__}:of_folder", folder, pictures, config, every_class, **packages.environment
        )
    except ServingError as error:
        kind = InputError if isinstance(error, FolderError) else StepError
        raise kind(f"{folder.path}: {error}") from error
    except StepError as error:
        raise StepError(f"{folder.path}: {error.problem}", error.remedy) from error
