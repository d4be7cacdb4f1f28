"""Putting a checkpoint's weights into a model: all of them, or none."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchcrate.builder import private_api
from torchcrate.builder.errors import InputError
from torchcrate.builder.sources.checkpoint import leftovers
from torchcrate.builder.sources.checkpoint.fold import folded
from torchcrate.builder.sources.checkpoint.read import Checkpoint
from torchcrate.builder.sources.checkpoint.select import Selection, best_prefixes, grouped, listing, select

_MOST_LISTED = 20
_REMEDY = (
    "Check that MODEL and MODEL_ARGS give the architecture that was trained. "
    "If you changed its layers, write a function that builds it, and use MODEL=file.py:factory."
)
_LORA = (
    "These are LoRA adapters, and the file does not hold their scale. Merge them (in PEFT, with "
    "merge_and_unload()) and save again. If they are merged already, set IGNORE_WEIGHTS='*lora_*'"
)


@dataclass(frozen=True)
class Head:
    """How to build the model again for another number of classes. `classes` is None where unknown."""

    classes: int | None
    rebuild: Callable[[int], nn.Module]


def fit(
    module: nn.Module,
    checkpoint: Checkpoint,
    key: str | None,
    head: Head | None = None,
    training_only: tuple[str, ...] = (),
    ignore: tuple[str, ...] = (),
) -> tuple[nn.Module, list[str]]:
    """The loaded module, and notes. Keys that start with one of `training_only` are dropped.

    `ignore` has IGNORE_WEIGHTS' patterns.
    """
    wanted = _sized_state(module)
    checkpoint, joined = folded(checkpoint, wanted)
    prefixes = best_prefixes(checkpoint, wanted, key)
    if not prefixes:
        raise InputError(
            f"None of the checkpoint's tensors belongs to this model. "
            f"It has {listing(checkpoint.tensors, 4)}; the model needs {listing(wanted, 4)}.",
            _REMEDY,
        )
    selection = select(checkpoint, prefixes, wanted)
    notes = list(selection.notes)
    if joined:
        notes.append(f"Joined {joined} pruned or normalised weight(s) that were saved in two parts.")
    unused = [name for name in checkpoint.tensors if _key(name, selection) not in wanted]
    named = {name for name in unused if leftovers.is_named(name, ignore)}
    notes += [
        f"IGNORE_WEIGHTS: {pattern} matches none of the weights that the model did not take."
        for pattern in ignore
        if not any(leftovers.is_named(name, [pattern]) for name in named)
    ]
    # CHECKPOINT_KEY says that the other sets of weights are not meant.
    passed_over = tuple(set(best_prefixes(checkpoint, wanted) if key else ()) - {selection.prefix})
    open_to_doubt = [
        name
        for name in unused
        if name not in named
        and not _key(name, selection).startswith(training_only)
        and (_key(name, selection) in selection.state or not name.startswith(passed_over))
    ]
    learned = set(leftovers.learned(checkpoint, selection, wanted, open_to_doubt))
    # A module may rename old keys as it loads, so what lies among its weights is offered to it.
    state = {
        name: value
        for name, value in selection.state.items()
        if name in wanted or selection.prefix + name in learned
    }
    if dropped := [selection.prefix + name for name in selection.state if name not in state]:
        notes.append(f"Left out of the model: {listing(grouped(dropped, checkpoint))}.")
    if head and _misshapen(module, state):
        for classes in dict.fromkeys(_class_counts(wanted, state, head.classes)):
            if not _misshapen(rebuilt := head.rebuild(classes), state):
                module = rebuilt
                notes.append(f"The checkpoint's head has {classes} classes.")
                break
    _load_strictly(module, state, _versions(checkpoint, selection))
    if outside := [name for name in unused if name in learned and _key(name, selection) not in state]:
        choice = " CHECKPOINT_KEY chooses one of several sets of weights." if prefixes[1:] else ""
        raise InputError(
            f"The checkpoint has learned weights that the model did not take: "
            f"{listing(grouped(outside, checkpoint))}. Without them it may answer differently from training.",
            _surplus_remedy(outside) + choice,
        )
    return module, notes


def _key(name: str, selection: Selection) -> str:
    """What the model would call a tensor; empty for one outside the chosen prefix."""
    return name.removeprefix(selection.prefix) if name.startswith(selection.prefix) else ""


def _surplus_remedy(names: Collection[str]) -> str:
    if any("lora_" in name.lower() for name in names):
        return _LORA
    modules = dict.fromkeys(name.rpartition(".")[0] or name for name in names)
    example = ",".join(modules) if len(modules) <= 4 else "KEY,GLOB,..."
    return f"{_REMEDY} If they served only in training, set IGNORE_WEIGHTS={example}"


def _sized_state(module: nn.Module) -> dict[str, Tensor]:
    """A lazy layer has no shape until it is loaded."""
    state = module.state_dict(keep_vars=True)
    return {
        name: torch.empty(0) if nn.parameter.is_lazy(value) else value
        for name, value in state.items()
        if isinstance(value, Tensor)
    }


def _misshapen(module: nn.Module, state: dict[str, Tensor]) -> dict[str, str]:
    return {
        name: f"{name} is {list(state[name].shape)} but needs {list(own.shape)}"
        for name, own in _sized_state(module).items()
        if name in state and own.numel() and state[name].shape != own.shape
    }


def _class_counts(wanted: dict[str, Tensor], state: dict[str, Tensor], classes: int | None) -> Iterator[int]:
    """A head's first dimension is the class count, or in a detector a multiple of it."""
    for name, own in reversed(wanted.items()):
        found = state.get(name, own)
        if found.shape != own.shape and found.ndim == own.ndim and found.shape[1:] == own.shape[1:]:
            per_class, rest = divmod(len(own), classes or len(own) or 1)
            if per_class and not rest and len(found) and len(found) % per_class == 0:
                yield len(found) // per_class
                return


def _versions(checkpoint: Checkpoint, selection: Selection) -> dict[str, object]:
    return {
        name.removeprefix(selection.prefix).removesuffix("."): version
        for name, version in checkpoint.versions.items()
        if name.startswith(selection.prefix)
    }


def _load_strictly(module: nn.Module, state: dict[str, Tensor], versions: dict[str, object]) -> None:
    misshapen = _misshapen(module, state)
    own = module.state_dict()
    loadable = OrderedDict((name, value) for name, value in state.items() if name not in misshapen)
    # Modules read their version from here, to rename old keys; MNASNet refuses to load without one.
    setattr(loadable, private_api.STATE_VERSIONS, getattr(own, private_api.STATE_VERSIONS, {}) | versions)
    try:
        result = module.load_state_dict(loadable, strict=False)
    except RuntimeError as error:
        raise InputError(f"The checkpoint does not fit the model. {error}", _REMEDY) from error
    # Files hold tied weights once, and BatchNorm's counter plays no part in inference.
    sized = _sized_state(module)
    filled = {id(value) for name, value in sized.items() if name in loadable}
    missing = [
        name
        for name in result.missing_keys
        if name not in misshapen
        and not name.endswith("num_batches_tracked")
        and id(sized.get(name)) not in filled
    ]
    faults = {
        "Missing": missing,
        "Wrong shape": list(misshapen.values()),
        "Not in the model": result.unexpected_keys,
    }
    if lines := [f"  {title}: {listing(names, _MOST_LISTED)}" for title, names in faults.items() if names]:
        remedy = _surplus_remedy(result.unexpected_keys) if result.unexpected_keys else _REMEDY
        raise InputError("\n".join(["The checkpoint does not fit the model.", *lines]), remedy)
