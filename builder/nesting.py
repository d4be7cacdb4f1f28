"""The size of nested values. YAML and pickle can name one value many times, or put it inside itself."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

MAX_DEPTH = 64


def written_size(value: Any, unwrap: Callable[[Any], Any] = lambda value: value) -> float:
    """About how many characters `value` has when written out; infinite if it nests past MAX_DEPTH.

    A shared value is measured once, so this takes no longer than reading it did.
    """
    measured: dict[tuple[int, int], float] = {}

    def size(item: Any, depth: int) -> float:
        item = unwrap(item)
        if not isinstance(item, dict | list | tuple | set | frozenset):
            return 1 + len(item) if isinstance(item, str | bytes) else 1
        if depth > MAX_DEPTH:
            return math.inf
        if (key := (id(item), depth)) not in measured:
            parts: Iterable[Any] = chain(item, item.values()) if isinstance(item, Mapping) else item
            total = 1.0
            for part in parts:
                if (total := total + size(part, depth + 1)) == math.inf:
                    break
            measured[key] = total
        return measured[key]

    return size(value, 1)
