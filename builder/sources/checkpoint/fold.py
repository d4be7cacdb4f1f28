"""Pruning and weight normalisation save a weight in two parts, which a plain model takes as one."""

from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from torch import Tensor

from torchcrate.builder.sources.checkpoint.read import Checkpoint
from torchcrate.builder.sources.checkpoint.select import endings


def _pruned(original: Tensor, mask: Tensor) -> Tensor | None:
    return original * mask if original.shape == mask.shape else None


def _normalised(length: Tensor, direction: Tensor) -> Tensor | None:
    """`length` has one value for each slice along one dimension, or one in all."""
    if length.ndim not in (0, direction.ndim) or sum(side > 1 for side in length.shape) > 1:
        return None
    if any(side not in (1, full) for side, full in zip(length.shape, direction.shape, strict=False)):
        return None
    over = [axis for axis in range(direction.ndim) if not length.ndim or length.shape[axis] == 1]
    direction = direction.float()
    norm: Tensor = torch.linalg.vector_norm(direction, dim=over, keepdim=True) if over else direction.abs()
    return direction * (length / norm)


# The endings of the two parts' names, around the name of the weight.
_PAIRS: tuple[tuple[str, str, str, Callable[[Tensor, Tensor], Tensor | None]], ...] = (
    ("", "_orig", "_mask", _pruned),
    ("", "_g", "_v", _normalised),
    ("parametrizations.", ".original0", ".original1", _normalised),
)


def folded(checkpoint: Checkpoint, wanted: Collection[str]) -> tuple[Checkpoint, int]:
    """With each pair joined whose weight the model wants, and the number of those."""
    tensors, holders = dict(checkpoint.tensors), dict(checkpoint.holders)
    for before, first, second, join in _PAIRS:
        for name in [name for name in tensors if name.endswith(first)]:
            stem = name.removesuffix(first)
            owner, dot, weight = stem.rpartition(".")
            whole = f"{owner}{dot}".removesuffix(before) + weight
            is_wanted = any(key in wanted for key in endings(whole))
            is_kept_apart = any(key in wanted for key in endings(name))
            if stem + second not in tensors or whole in tensors or is_kept_apart or not is_wanted:
                continue
            if (value := join(tensors[name], tensors[stem + second])) is not None:
                del tensors[name], tensors[stem + second]
                tensors[whole], holders[whole] = value, holders[name]
    return replace(checkpoint, tensors=tensors, holders=holders), len(checkpoint.tensors) - len(tensors)
