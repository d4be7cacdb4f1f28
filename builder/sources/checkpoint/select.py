"""Finding one model's weights among everything that a checkpoint holds."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from torchcrate.builder.errors import InputError
from torchcrate.builder.sources.checkpoint.read import Checkpoint

_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|teacher|shadow)(?![a-z])", re.I)


@dataclass(frozen=True)
class Selection:
    prefix: str
    state: dict[str, Tensor]
    notes: tuple[str, ...]


def listing(items: Iterable[str], most: int = 8) -> str:
    every = list(items)
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if len(every) > most else "")


def endings(name: str) -> list[str]:
    """`a.b.c`, `b.c` and `c`."""
    return [name, *(name[dot.end() :] for dot in re.finditer(r"\.", name))]


def best_prefixes(checkpoint: Checkpoint, wanted: Mapping[str, Tensor], key: str | None = None) -> list[str]:
    """The prefixes behind which most of `wanted` lies, raw weights before averaged ones."""
    found: Counter[str] = Counter()
    fitting: Counter[str] = Counter()
    for name, tensor in checkpoint.tensors.items():
        for ending in endings(name):
            if (match := wanted.get(ending)) is not None:
                found[name.removesuffix(ending)] += 1
                fitting[name.removesuffix(ending)] += match.size() == tensor.size()
    candidates = list(found)
    if key is not None and found:
        candidates = _named(key, [prefix for prefix in found if 2 * found[prefix] > max(found.values())])
    best = max(((found[prefix], fitting[prefix]) for prefix in candidates), default=None)
    tied = [prefix for prefix in candidates if (found[prefix], fitting[prefix]) == best]
    return sorted(tied, key=is_averaged)


def is_averaged(prefix: str) -> bool:
    return _AVERAGED.search(prefix) is not None


def _named(key: str, prefixes: Collection[str]) -> list[str]:
    part = f"{key.strip('.')}."
    exact = [prefix for prefix in prefixes if (prefix or ".") == part]
    if named := exact or [prefix for prefix in prefixes if f".{part}" in f".{prefix}"]:
        return named
    raise InputError(
        f"The checkpoint has no weights for this model under the key {key!r}.",
        f"Set CHECKPOINT_KEY to one of: {listing(map(_shown, prefixes))}",
    )


def _shown(prefix: str) -> str:
    return prefix.removesuffix(".") or "."


def select(
    checkpoint: Checkpoint, prefixes: list[str], wanted: Collection[str], option: str = "CHECKPOINT_KEY="
) -> Selection:
    """Take the first of `prefixes`, and say what was passed over."""
    prefix, *others = prefixes or [""]
    inside = {name.removeprefix(prefix): name for name in checkpoint.tensors if name.startswith(prefix)}
    # An optimiser, an EMA copy or a step count may lie right beside the weights.
    holders = {checkpoint.holders[name] for key, name in inside.items() if key in wanted}
    copies = tuple(other for other in others if other.startswith(prefix))

    def belongs(key: str, name: str) -> bool:
        is_beside = checkpoint.holders[name] not in holders or "." not in key or name.startswith(copies)
        return key in wanted or not is_beside

    state = {key: checkpoint.tensors[name] for key, name in inside.items() if belongs(key, name)}
    notes = []
    if others:
        choices = " or ".join(f"{option}{_shown(other)}" for other in others)
        notes.append(
            f"The checkpoint holds {len(prefixes)} sets of weights. "
            f"Took '{_shown(prefix)}'; for another, give {choices}"
        )
    elif prefix:
        notes.append(f"Took the checkpoint's weights from '{_shown(prefix)}'.")
    taken = {inside[key] for key in state}
    if left := [name for name in checkpoint.tensors if name not in taken]:
        notes.append(f"Ignored in the checkpoint: {listing(grouped(left, checkpoint))}.")
    return Selection(prefix, state, tuple(notes))


def grouped(names: list[str], checkpoint: Checkpoint) -> Iterable[str]:
    groups: dict[str, list[str]] = {}
    for name in names:
        top = checkpoint.holders[name].partition(".")[0]
        groups.setdefault(top, []).append(name)
    for top, members in groups.items():
        if len(members) <= 4:
            yield from members
            continue
        depth = 2 if top else 1
        for group, count in Counter(".".join(name.split(".")[:depth]) for name in members).items():
            yield f"{group}.* ({count} tensors)" if group not in members else group
