"""One run of `predict`: check the model, answer the files, and keep count."""

import base64
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torchcrate.preprocessing.errors import LimitError
from torchcrate.serving import cpus, runtimes
from torchcrate.serving.checks import selfcheck, startup, stored_answer
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.predict import files
from torchcrate.serving.predict.batches import Batches, Outcome
from torchcrate.serving.predict.shard import Shard
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.runtimes.base import Model
from torchcrate.serving.server.config import MIB, Config
from torchcrate.serving.server.memory_budget import Scratch
from torchcrate.serving.tasks.base import Options


class Job:
    def __init__(self, folder: ModelFolder, paths: Sequence[Path], shard: Shard, config: Config) -> None:
        self.predictor = Predictor.of(folder, config.limits)
        self._folder, self._paths, self._shard, self._config = folder, paths, shard, config
        self._threads = config.threads or cpus.available()
        self._scratch = Scratch(config.decode_memory_mb * MIB)
        self._answered = self._failed = self._bad_files = 0
        self._skipped: Counter[str] = Counter()

    @cached_property
    def total(self) -> int:
        """How many outcomes there will be. The folders are listed twice rather than kept in memory."""
        return sum(1 for _ in files.entries(self._paths, self._shard))

    @property
    def _batch_size(self) -> int:
        return size if (size := self._folder.info.batch_size) <= self.total else 1

    def load(self, device: str) -> Model:
        """The model, once it has passed the server's start-up check."""
        folder = self._folder
        if folder.answer_file:  # an edited folder is bad input, and is refused before the slow part
            sample, expected = selfcheck.read_proof(folder)
            stored_answer.require_same(folder, expected, sample)
        model = runtimes.load(folder, device, self._threads)
        proven = startup.prove(model, folder, sorted({1, self._batch_size}), self._config.speed_ups)
        self.predictor.use(proven.speed_ups)
        return proven.model

    def outcomes(self, model: Model, options: Options) -> Iterator[Outcome]:
        batches = Batches(self.predictor, model, self._batch_size, options, self._threads, self._scratch)
        for outcome in batches.answer(files.entries(self._paths, self._shard)):
            if outcome.skipped:
                self._skipped[outcome.skipped] += 1
            elif outcome.error:
                self._failed += 1
                self._bad_files += outcome.bad_file
            else:
                self._answered += 1
            yield outcome

    def line(self, outcome: Outcome, details: Mapping[str, str]) -> dict[str, Any]:
        """`details` go before an answer."""
        path = outcome.entry.path
        line = {"picture": _text(path)}
        if line["picture"] != path:
            line["picture_base64"] = base64.b64encode(os.fsencode(path)).decode()
        if outcome.error:
            return line | {"error": _text(outcome.error)}
        return {**line, **details, **self.predictor.as_object(outcome.result)}

    def exit_status(self) -> int:
        """2 for bad input, and 1 where the model, a hook or the file system failed."""
        if self._failed > self._bad_files:
            return 1
        return 2 if self._failed or self._found_nothing else 0

    def summary(self) -> str:
        shard = f"Shard {self._shard.index} of {self._shard.count}: " if self._shard.count > 1 else ""
        kinds = "; ".join(f"{kind}: {count:,}" for kind, count in sorted(self._skipped.items()))
        counts = f"{self._answered:,} answered, {self._failed:,} failed, {self._skipped.total():,} skipped"
        text = f"{shard}{counts}{f' ({kinds})' if kinds else ''}."
        if self._found_nothing:
            return f"There is no picture in {', '.join(map(str, self._paths))}. Check the path. {text}"
        return text

    @cached_property
    def _found_nothing(self) -> bool:
        """As with a volume that is not mounted. A shard may be empty while others have pictures."""
        if self._answered or self._failed:
            return False
        return self._shard.count == 1 or all(map(_is_skipped, files.entries(self._paths)))


def _is_skipped(entry: files.Entry) -> bool:
    try:
        if not entry.named:
            entry.read(limit=0)
    except (files.Skipped, OSError, LimitError) as error:
        return isinstance(error, files.Skipped)
    return False


def _text(text: str) -> str:
    """Bytes of a name that are not UTF-8 become `\\xe9`. Many JSON readers refuse Python's stand-ins."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
