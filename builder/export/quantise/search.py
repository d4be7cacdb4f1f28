"""Chooses the layers to leave in fp32. It never sees the held-out pictures."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
Measure = Callable[[Sequence[T]], float]  # of the model with these layers in int8, and the others in fp32


def layers_to_leave(layers: Sequence[T], harm: Measure[T], agreement: Measure[T], target: float) -> list[T]:
    """The first choice that reaches `target`, or else the best. At least half of the layers are quantised."""
    worst_first, most = _by_harm(layers, harm), len(layers) // 2
    left_out: list[T] = []
    best: tuple[float, list[T]] = (-1, [])
    while True:
        share = agreement([layer for layer in layers if layer not in left_out])
        if share > best[0]:
            best = share, [layer for layer in layers if layer in left_out]
        if share >= target or len(left_out) == most:
            return best[1]
        # Growing by half keeps the number of trials low.
        left_out += itertools.islice(worst_first, min(max(1, len(left_out) // 2), most - len(left_out)))


def _by_harm(layers: Sequence[T], harm: Measure[T]) -> Iterator[T]:
    """Halves the most harmful run of layers until it is a single one. Harmless runs are measured once."""
    runs = [(0.0, 0, len(layers))]
    while runs:
        _, start, end = heapq.heappop(runs)
        if end - start == 1:
            yield layers[start]
            continue
        middle = (start + end) // 2
        for first, last in ((start, middle), (middle, end)):
            heapq.heappush(runs, (-harm(layers[first:last]), first, last))
