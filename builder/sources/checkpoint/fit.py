"""Putting a checkpoint's weights into a model: all of them, or none."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchcrate.builder import private_api
from torchcrate.builder.errors import InputError
from torchcrate.builder.sources.checkpoint.read import Checkpoint
from torchcrate.builder.sources.checkpoint.select import Selection, best_prefixes, listing, select

_MOST_LISTED = 20
_REMEDY = (
    "Check that MODEL and MODEL_ARGS give the architecture that was trained. "
    "If you changed its layers, write a function that builds it, and use MODEL=file.py:factory."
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
) -> tuple[nn.Module, list[str]]:
    """The loaded module, and notes. Keys that start with one of `training_only` are dropped."""
    wanted = _sized_state(module)
    prefixes = best_prefixes(checkpoint, wanted, key)
    if not prefixes:
        raise InputError(
            f"None of the checkpoint's tensors belongs to this model. "
            f"It has {listing(checkpoint.tensors, 4)}; the model needs {listing(wanted, 4)}.",
            _REMEDY,
        )
    selection = select(checkpoint, prefixes, wanted)
    state = {name: value for name, value in selection.state.items() if not name.startswith(training_only)}
    notes = list(selection.notes)
    if head and _misshapen(module, state):
        for classes in dict.fromkeys(_class_counts(wanted, state, head.classes)):
            if not _misshapen(rebuilt := head.rebuild(classes), state):
                module = rebuilt
                notes.append(f"The checkpoint's head has {classes} classes.")
                break
    _load_strictly(module, state, _versions(checkpoint, selection))
    return module, notes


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
        raise InputError("\n".join(["The checkpoint does not fit the model.", *lines]), _REMEDY)
