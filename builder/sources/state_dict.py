"""Comparing and fingerprinting parameters and buffers."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor


@dataclass(frozen=True)
class Difference:
    """A side's shape and dtype are None where it lacks the key.

    `largest` is the largest absolute difference: None unless both sides have the same shape, and infinite
    where only one has a NaN.
    """

    key: str
    left_shape: tuple[int, ...] | None
    right_shape: tuple[int, ...] | None
    left_dtype: str | None
    right_dtype: str | None
    largest: float | None

    def __str__(self) -> str:
        if self.left_shape is None or self.right_shape is None:
            return f"{self.key}: only in the {'second' if self.left_shape is None else 'first'}"
        if self.largest is None:
            return f"{self.key}: shape {list(self.left_shape)} against {list(self.right_shape)}"
        types = (
            f", {self.left_dtype} against {self.right_dtype}" if self.left_dtype != self.right_dtype else ""
        )
        return f"{self.key}: differs by up to {self.largest:.3g}{types}"


def is_ignored(key: str, patterns: Iterable[str]) -> bool:
    """A pattern is a key, a module that holds it (`fc`), or a glob (`*.num_batches_tracked`)."""
    return any(
        key == pattern or key.startswith(f"{pattern.removesuffix('.')}.") or fnmatchcase(key, pattern)
        for pattern in patterns
    )


def differences(
    left: Mapping[str, Tensor], right: Mapping[str, Tensor], ignore: Iterable[str] = ()
) -> list[Difference]:
    """The tensors that differ in value, shape or dtype, or that one side lacks."""
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    found = []
    for key in {**left, **right}:
        if is_ignored(key, patterns):
            continue
        one, other = left.get(key), right.get(key)
        (left_shape, left_dtype), (right_shape, right_dtype) = _form(one), _form(other)
        is_comparable = left_shape == right_shape
        largest = _largest(one, other) if one is not None and other is not None and is_comparable else None
        if largest != 0 or left_dtype != right_dtype:
            found.append(Difference(key, left_shape, right_shape, left_dtype, right_dtype, largest))
    return found


def _form(tensor: Tensor | None) -> tuple[tuple[int, ...] | None, str | None]:
    return (None, None) if tensor is None else (tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def _largest(one: Tensor, other: Tensor) -> float:
    one, other = _plain(one), _plain(other)
    if one.dtype == other.dtype and torch.equal(one, other):
        return 0.0
    wide = torch.complex128 if one.is_complex() or other.is_complex() else torch.float64
    one, other = one.to(wide), other.to(wide)
    same = (one == other) | (one.isnan() & other.isnan())
    gaps = (one - other).abs().nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(same, 0)
    return float(gaps.max()) if gaps.numel() else 0.0


def digest(state: Mapping[str, object]) -> str:
    """SHA-256 of the tensors' names, shapes and values."""
    sha256 = hashlib.sha256()
    for key, value in sorted(state.items()):
        if isinstance(value, Tensor):
            sha256.update(f"{key} {value.dtype} {list(value.shape)}\n".encode())
            sha256.update(_plain(value).contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return sha256.hexdigest()
