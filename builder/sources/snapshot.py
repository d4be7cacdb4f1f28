"""Everything that a model holds, at one moment: to see what `forward` changes, and to undo it."""

import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import partial
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcrate.builder import private_api
from torchcrate.builder.sources import state_dict

# The way from the model to a value, such as (".head", ".grids", "[0]").
Place = tuple[str, ...]

_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
_PLAIN = (Number, str, bytes, Enum, np.generic, torch.dtype, torch.device)


def name_of(place: Place) -> str:
    return "".join(place).removeprefix(".")


class Snapshot:
    """Parameters, buffers and other attributes, also inside lists, dicts and helper objects.

    Without `copy` it shares the model's tensors, and holds only until the model runs again.
    """

    def __init__(self, module: nn.Module, *, copy: bool = True) -> None:
        self._module, self._copy = module, copy
        self._values: dict[Place, Any] = {}
        self._writes: dict[Place, tuple[Tensor, int]] = {}
        self._undo: list[tuple[Place, Callable[[], object]]] = []
        self._holders: list[tuple[Place, dict[Any, Any], str, dict[Any, Any], Container[str]]] = []
        self._seen: dict[int, object] = {}
        waiting: deque[tuple[Place, Any]] = deque([((), module)])
        while waiting:
            place, value = waiting.popleft()
            waiting.extend(((*place, step), item) for step, item in self._take(place, value))

    def differences(self, other: "Snapshot") -> list[Place]:
        ours, theirs = self._values, other._values
        return [
            place
            for place in {**ours, **theirs}
            if place not in ours or place not in theirs or not _same(ours[place], theirs[place])
        ]

    def touched(self) -> list[Place]:
        """What has changed since, and tensors that were written to but kept their values."""
        now = Snapshot(self._module, copy=False)
        written = [
            place
            for place, (tensor, version) in now._writes.items()
            if (before := self._writes.get(place)) and (before[0] is not tensor or before[1] != version)
        ]
        return [*self.differences(now), *written]

    def restore(self, wanted: Callable[[Place], bool] = lambda place: True) -> None:
        changed = set(filter(wanted, self.differences(Snapshot(self._module, copy=False))))
        affected = {place[:end] for place in changed for end in range(len(place) + 1)}
        for place, undo in self._undo:
            if place in affected:
                undo()
        for place, holder, form, before, hidden in self._holders:
            for key in {**holder, **before} if place in affected else ():
                if key in hidden or (*place, form.format(key)) not in affected:
                    continue
                if key not in before:
                    del holder[key]
                elif key not in holder or holder[key] is not before[key]:
                    holder[key] = before[key]

    def _take(self, place: Place, value: Any) -> Iterable[tuple[str, Any]]:
        """Note one value, and give what it holds."""
        self._values[place] = value if isinstance(value, _PLAIN) else type(value)
        if isinstance(value, Tensor):
            if not (value.is_meta or nn.parameter.is_lazy(value)):
                self._take_tensor(place, value)
        elif isinstance(value, np.ndarray):
            self._values[place] = saved = value.copy() if self._copy else value
            if value.flags.writeable:
                self._undo.append((place, partial(np.copyto, value, saved)))
        elif isinstance(value, set):
            self._values[place] = members = frozenset(value)
            self._undo.append((place, partial(_refill, value, members)))
        elif isinstance(value, tuple):
            return ((f"[{index}]", item) for index, item in enumerate(value))
        elif not isinstance(value, _PLAIN) and id(value) not in self._seen:
            self._seen[id(value)] = value
            return self._members(place, value)
        return ()

    def _take_tensor(self, place: Place, tensor: Tensor) -> None:
        memory = tensor.detach()
        self._values[place] = saved = memory.clone() if self._copy else memory
        self._writes[place] = (tensor, private_api.write_count(tensor))
        self._undo.append((place, partial(_put_back, tensor, memory, saved)))

    def _members(self, place: Place, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, torch.jit.ScriptModule):
            yield from ((f".{name}", child) for name, child in value.named_children())
            for name, item in private_api.script_attributes(value):
                # TorchScript hands out copies of its lists and dicts, so they are set again whole.
                self._undo.append(((*place, f".{name}"), partial(setattr, value, name, item)))
                yield f".{name}", item
        elif isinstance(value, nn.Module):
            # A lazy layer makes its weights and changes its class in its first run, for good.
            if not any(map(nn.parameter.is_lazy, (*value.parameters(False), *value.buffers(False)))):
                yield from self._entries(place, vars(value), ".{}", _BOOKKEEPING)
                for registry in private_api.REGISTRIES:
                    yield from self._entries(place, vars(value)[registry], ".{}")
                for registry in private_api.HOOKS:
                    hooks = vars(value)[registry]
                    self._undo.append(((*place, f".{registry}"), partial(_refill, hooks, dict(hooks))))
                    yield f".{registry}", len(hooks)  # a hook has another key each time it is added
        elif isinstance(value, dict):
            yield from self._entries(place, value, "[{!r}]")
        elif isinstance(value, list | deque):
            self._undo.append((place, partial(_refill, value, list(value))))
            yield from ((f"[{index}]", item) for index, item in enumerate(value))
        elif _is_helper(value):
            yield from self._entries(place, vars(value), ".{}")

    def _entries(
        self, place: Place, holder: dict[Any, Any], form: str, hidden: Container[str] = ()
    ) -> Iterator[tuple[str, Any]]:
        before = {key: item for key, item in holder.items() if key not in hidden}
        self._holders.append((place, holder, form, before, hidden))
        return ((form.format(key), item) for key, item in before.items())


@contextmanager
def undone(module: nn.Module) -> Iterator[None]:
    """Leave the model as it was, whatever running it changes."""
    before = Snapshot(module)
    try:
        yield
    finally:
        before.restore()


def _is_helper(value: Any) -> bool:
    """An object with attributes of its own, but no class, function, logger or the like."""
    is_standard = str(type(value).__module__).partition(".")[0] in sys.stdlib_module_names
    has_attributes = isinstance(getattr(value, "__dict__", None), dict)
    return has_attributes and (not is_standard or isinstance(value, SimpleNamespace))


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return not state_dict.differences({"": one}, {"": other})
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return bool(one.shape == other.shape and one.tobytes() == other.tobytes())
    return bool(one == other or (one != one and other != other))  # NaN


def _put_back(tensor: Tensor, memory: Tensor, saved: Tensor) -> None:
    with torch.inference_mode(memory.is_inference()), torch.no_grad():
        tensor.data = memory
        # An expanded view cannot be written to; the tensor that it shows is put back instead.
        if not (memory.layout == torch.strided and 0 in memory.stride()) and not _same(memory, saved):
            memory.copy_(saved)


def _refill(holder: Any, items: Iterable[Any]) -> None:
    holder.clear()
    (holder.update if isinstance(holder, set | dict) else holder.extend)(items)
