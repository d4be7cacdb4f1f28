"""Splits files among several runs that know nothing of each other."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from torchcrate.serving.errors import ConfigError

JOB_INDEX = "JOB_COMPLETION_INDEX"
INDEX_HELP = f"Which shard to answer, from 0. By default, an Indexed Job's {JOB_INDEX}."
COUNT_HELP = "Split the files into this many shards, and answer one of them."


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    @classmethod
    def read(cls, index: int | None, count: int | None, environment: Mapping[str, str]) -> Self:
        if count is None:
            if index is not None:
                raise ConfigError("--shard-index needs --shard-count. Give the number of shards too.")
            return cls()
        if count < 1:
            raise ConfigError(f"--shard-count is {count}. Give 1 or more.")
        if index is None:
            text = environment.get(JOB_INDEX, "").strip() or ("0" if count == 1 else "")
            if not text.isdecimal():
                raise ConfigError(
                    f"--shard-count needs an index. Give --shard-index, from 0 to {count - 1}, "
                    f"or run in a Job with `completionMode: Indexed`, which sets {JOB_INDEX}."
                )
            index = int(text)
        if not 0 <= index < count:
            raise ConfigError(
                f"There is no shard {index}: the indices of {count} shards run from 0 to {count - 1}. "
                "In a Job, --shard-count must equal `completions`."
            )
        return cls(index, count)

    def warnings(self, environment: Mapping[str, str]) -> list[str]:
        if self.count > 1 or environment.get(JOB_INDEX, "0") == "0":
            return []
        return [f"{JOB_INDEX} is set, but without --shard-count this pod answers every picture it is given."]

    def holds(self, name: bytes) -> bool:
        """By the name alone, so that neither a listing's order nor a file added since can move a file."""
        return self.count == 1 or int.from_bytes(hashlib.sha256(name).digest()[:8]) % self.count == self.index


WHOLE = Shard()
