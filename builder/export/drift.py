"""Refuses a model that remembers earlier pictures, whose answers would drift in service.

Writing to an attribute is harmless if the model ends up the same, and answers the same, whatever it saw
before. That holds for a table built on first use, and for a last activation that is only stored.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from torchcrate.builder import private_api
from torchcrate.builder.errors import StepError
from torchcrate.builder.export.formats.torchscript import nodes_of
from torchcrate.builder.export.job import tensors_of
from torchcrate.builder.export.tolerances import TOLERANCES
from torchcrate.builder.sources.checkpoint.select import listing
from torchcrate.builder.sources.loaded import Loaded
from torchcrate.builder.sources.snapshot import Place, Snapshot, name_of
from torchcrate.serving import tasks
from torchcrate.serving.outputs import Batch, Row

# Inputs far out of range move a running minimum or maximum too.
_FACTORS = (1, 30, -30)
_NAMES_SHOWN = 5
# torchvision's detectors work these out once, from shapes. Further runs of a detector are slow.
_KNOWN_CACHES = re.compile(r"_roi_pool\.(scales|map_levels)\b")


def is_written_to(untouched: Snapshot) -> bool:
    return not all(_KNOWN_CACHES.search(name_of(place)) for place in untouched.touched())


def refuse_memory(
    loaded: Loaded, untouched: Snapshot, run: Callable[[Batch], list[Row]], sample: Batch, other: Batch
) -> None:
    """`untouched` is the model before it first ran. `sample` and `other` are batches of one picture.

    Afterwards the model has its caches built, and no picture's trace in a parameter or buffer.
    """
    module = loaded.module

    def answer(batch: Batch) -> Row:
        with torch.random.fork_rng(devices=[]):  # randomness is another fault, with its own message
            return run(batch)[0]

    untouched.restore()
    first, after_first = answer(sample), Snapshot(module)
    untouched.restore()
    for factor in _FACTORS:
        with suppress(StepError):
            answer(other * np.float32(factor))
    stored = after_first.differences(Snapshot(module, copy=False))
    tolerance = TOLERANCES["fp32"]["cpu"]
    for _ in range(2):
        again = answer(sample)
        if kept := after_first.differences(Snapshot(module, copy=False)):
            raise _refusal(_outermost(kept))
        if stored and not tasks.named(loaded.task).compare(again, first, tolerance).error <= tolerance:
            raise _refusal(_outermost(stored))
    weights, of_pictures = tensors_of(module), set(stored)
    untouched.restore(lambda place: place in of_pictures and name_of(place) in weights)


def _outermost(places: list[Place]) -> list[str]:
    """A list's name, and not that of each item."""
    return [re.sub(r"\[\d+\].*", "", name_of(place)) for place in places]


def refuse_script_objects(module: Any) -> None:
    """Python cannot look into a helper object in a TorchScript file, so its code is read instead."""
    if not isinstance(module, torch.jit.ScriptModule):
        return
    modules = {private_api.script_type(part).qualified_name() for part in module.modules()}
    for node in nodes_of(module.inlined_graph):
        if node.kind() == "prim::SetAttr":
            owner = node.inputsAt(0)
            if owner.node().kind() == "prim::GetAttr" and owner.type().qualified_name() not in modules:
                raise _refusal([f"{owner.node().s('name')}.{node.s('name')}"])


def _refusal(names: Iterable[str]) -> StepError:
    listed = listing(dict.fromkeys(names), _NAMES_SHOWN)
    return StepError(
        f"The model changes its own state in forward: {listed}. In service it would carry that from one "
        "request to the next, so its answers could drift.",
        "Update it only under `if self.training:`, or keep it in a local variable.",
    )
