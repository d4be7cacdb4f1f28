"""Judges the tensors that the model did not take: a trainer's, or part of the network that was trained."""

import re
from collections.abc import Collection, Iterable, Mapping

import torch

from torchcrate.builder.sources.checkpoint.read import Checkpoint
from torchcrate.builder.sources.checkpoint.select import Selection, endings, is_averaged
from torchcrate.builder.sources.state_dict import is_ignored


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])", re.I)


_TRAINERS = _words(
    r"optim(?:i[sz]ers?)?|opt|(?:lr)?schedulers?|callbacks|loops|loss(?:es|fn)?|criteri(?:on|a)|teacher"
    r"|discriminator|rng|task_state"
)
# A layer may be called so too, as in `metric_fc`, so these count only for what is not a layer's weight.
_RECORDS = _words(
    r"best|last|epochs?|steps?|iter(?:ation)?s?|lr|metrics?|acc(?:uracy)?|top|f1|auc|m?iou|score|history|seed"
    r"|confusion|(?:class|pos)_weights?|n_averaged|train|val|test"
)
_LAYER_WEIGHT = re.compile(
    r"(?:^|\.)(?:(?:in_proj_)?(?:weight|bias)(?:_\w+)?|running_\w+|lora_\w+|original\d?)$"
)


def is_named(name: str, patterns: Collection[str]) -> bool:
    """A pattern may leave out the keys and prefixes that wrap the weights."""
    return any(is_ignored(ending, patterns) for ending in endings(name))


def learned(
    checkpoint: Checkpoint, selection: Selection, wanted: Collection[str], names: Iterable[str]
) -> list[str]:
    """Those of `names` without which the model may not be the one that was trained."""
    taken = {selection.prefix + key: value for key, value in selection.state.items() if key in wanted}
    holders = {checkpoint.holders[name] for name in taken}
    # A module that is registered under two names is saved under both.
    aliases = {_place(value) for value in taken.values()}
    names = [name for name in names if _place(checkpoint.tensors[name]) not in aliases]
    branches = {name: _branch(name, checkpoint.holders[name], selection.prefix) for name in names}
    copies = _copies(branches, wanted)
    found = []
    for name, branch in branches.items():
        holder, is_layers = checkpoint.holders[name], bool(_LAYER_WEIGHT.search(name))
        is_apart = holder not in holders
        if not checkpoint.tensors[name].is_floating_point() and not is_layers:
            continue
        if _TRAINERS.search(branch) or (is_averaged(branch) and (is_apart or branch in copies)):
            continue
        if _RECORDS.search(branch) and (not is_layers or (is_apart and branch in copies)):
            continue
        if is_layers or not is_apart or name in checkpoint.parameters or holder in checkpoint.versions:
            found.append(name)
    return found


def _place(tensor: torch.Tensor) -> object:
    return (tensor.data_ptr(), tensor.shape) if tensor.layout == torch.strided else id(tensor)


def _branch(name: str, holder: str, prefix: str) -> str:
    """Where `name` leaves the path to the model's weights: the dicts that hold it, and its first module."""
    parts, path = name.split("."), prefix.split(".")
    start = next((at for at, (a, b) in enumerate(zip(parts, path, strict=False)) if a != b), len(parts) - 1)
    return ".".join(parts[start : max(holder.count("."), start + 1)])


def _copies(branches: Mapping[str, str], wanted: Collection[str]) -> set[str]:
    """The branches that hold most of the model again. An attention block may be called `ema` too."""
    # Some trainers take the dots out of the names of their averaged weights.
    keys = {spelling: key for key in wanted for spelling in (key, key.replace(".", ""))}
    held: dict[str, set[str]] = {}
    for name, branch in branches.items():
        held.setdefault(branch, set()).update(keys[each] for each in endings(name) if each in keys)
    weights = [key for key in wanted if key.endswith("weight")]
    return {branch for branch, found in held.items() if 2 * len(found.intersection(weights)) > len(weights)}
