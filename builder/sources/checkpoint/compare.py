"""Comparing the weights in two files, however each was saved."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError
from torchcrate.builder.sources.checkpoint.read import Checkpoint, read_checkpoint
from torchcrate.builder.sources.checkpoint.select import best_prefixes, is_averaged, select
from torchcrate.builder.sources.state_dict import Difference, differences, is_ignored
from torchcrate.serving.folder import ModelFolder

State = dict[str, Tensor]
_TRAINING_STATE = re.compile(r"optim|sched|scaler|callbacks|loops|rng", re.I)


def compare_files(
    left: str | PathLike[str],
    right: str | PathLike[str],
    ignore: Iterable[str] = (),
    *,
    keys: tuple[str | None, str | None] = (None, None),
    allow_pickle: bool = False,
) -> list[Difference]:
    """What differs between two checkpoints, exported files or model folders; empty if nothing does.

    `keys` chooses, as CHECKPOINT_KEY does, in a file that holds several sets of weights.
    """
    one, other = _states(Path(left), Path(right), keys, allow_pickle)
    return differences(one, other, ignore)


def report(
    left: Path, right: Path, ignore: tuple[str, ...], keys: tuple[str | None, str | None], allow_pickle: bool
) -> dict[str, Any]:
    """The same as plain data, for a caller that imports no torch."""
    one, other = _states(left, right, keys, allow_pickle)
    names = one.keys() | other.keys()
    for pattern in ignore:
        if not any(is_ignored(name, [pattern]) for name in names):
            progress.warn("--ignore %s matches no key.", pattern)
    return {
        "compared": sum(not is_ignored(name, ignore) for name in names),
        "differences": [asdict(difference) for difference in differences(one, other, ignore)],
    }


def _states(left: Path, right: Path, keys: tuple[str | None, str | None], allow_pickle: bool) -> list[State]:
    paths = [ModelFolder.open(path).model_file if path.is_dir() else path for path in (left, right)]
    for path in paths:
        if not path.is_file():
            raise InputError(
                f"There is no file {path}.", "Give two checkpoints, exported files or model folders."
            )
    files = [read_checkpoint(path, allow_pickle) for path in paths]
    mains = [_main_state(file) for file in files]
    # The file with fewer wrappers around its keys shows what the model calls them.
    wanted = max(mains, key=lambda main: (min(_matches(file, main) for file in files), -len(main)))
    states = []
    for side, path, file, main, key in zip("ab", paths, files, mains, keys, strict=True):
        if not (prefixes := best_prefixes(file, wanted, key)):
            states.append(main)
            continue
        selection = select(file, prefixes, wanted.keys() | main.keys(), option=f"--key-{side} ")
        for note in selection.notes:
            progress.note("%s: %s", path.name, note)
        states.append(selection.state)
    return states


def _main_state(file: Checkpoint) -> State:
    """The largest dict of tensors that is not a trainer's own, without DataParallel's prefix."""
    counts = Counter(file.holders.values())
    holder = max(
        counts, key=lambda name: (not _TRAINING_STATE.search(name), not is_averaged(name), counts[name])
    )
    state = {
        name.removeprefix(holder): value
        for name, value in file.tensors.items()
        if file.holders[name] == holder
    }
    while all(name.startswith("module.") for name in state):
        state = {name.removeprefix("module."): value for name, value in state.items()}
    return state


def _matches(file: Checkpoint, wanted: State) -> int:
    prefix = next(iter(best_prefixes(file, wanted)), "")
    return sum(prefix + name in file.tensors for name in wanted)
