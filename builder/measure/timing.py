"""Timing several things fairly, and summing up the times."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

T = TypeVar("T")

# TorchScript profiles its first run and optimises in the next ones.
WARM_UP_RUNS = 3
_MOST_RUNS = 1000


def percentile(values: Sequence[float], percent: float) -> float:
    """By nearest rank, so it is a value that was seen: of up to 99 values, the p99 is the largest."""
    return sorted(values)[max(1, math.ceil(len(values) * percent / 100)) - 1]


@dataclass(frozen=True)
class Timing:
    """Latencies are a whole batch's; the other figures follow from the median."""

    runs: int
    median_ms: float
    p99_ms: float
    ms_per_image: float
    images_per_second: float

    @classmethod
    def of(cls, seconds: Sequence[float], batch_size: int) -> Self:
        median = statistics.median(seconds)
        p99 = percentile(seconds, 99)
        return cls(len(seconds), median * 1e3, p99 * 1e3, median * 1e3 / batch_size, batch_size / median)


@dataclass(frozen=True)
class Effort:
    """At least `runs` of each, and further ones until each has had `seconds` on average."""

    runs: int
    seconds: float = 0.0


def in_turn(everyone: Sequence[T], turn: int) -> list[T]:
    """Each turn starts with another."""
    first = turn % len(everyone)
    return [*everyone[first:], *everyone[:first]]


def interleave(
    jobs: Mapping[str, Callable[[], object]],
    effort: Effort,
    synchronise: Callable[[], None] = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, list[float]]:
    """Seconds of each run. Jobs take turns, so a busy moment or a hot chip slows them all alike."""
    names = list(jobs)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    deadline = clock() + effort.seconds * len(names)
    done = 0
    while done < effort.runs or (done < _MOST_RUNS and clock() < deadline):
        for name in in_turn(names, done):
            synchronise()
            started = clock()
            jobs[name]()
            synchronise()
            seconds[name].append(clock() - started)
        done += 1
    return seconds
