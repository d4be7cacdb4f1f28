"""How far one picture's outputs are from the expected ones. Export and self-check share this measure."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchcrate.serving.outputs import Row


@dataclass(frozen=True, order=True)
class Gap:
    """The largest relative error and its place. The error is infinite for outputs of another kind."""

    error: float
    what: str

    def __str__(self) -> str:
        return (
            self.what if math.isinf(self.error) else f"{self.what} has a relative error of {self.error:.1e}"
        )


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """|actual - expected| / |expected| in the L2 norm; for integers, the share that differs."""
    if np.array_equal(actual, expected):
        return 0.0
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected))
    # Summed without BLAS, whose threads would go on spinning beside the model's.
    scale = np.square(expected, dtype=np.float64).sum()
    distance = np.square(np.subtract(actual, expected, dtype=np.float64)).sum()
    return math.sqrt(distance / scale) if scale else math.inf


def not_finite(row: Row) -> str | None:
    """The name of an output that holds NaN or infinity."""
    return next((name for name, array in row.items() if not np.isfinite(array).all()), None)


def incomparable(actual: Row, expected: Row) -> Gap | None:
    if actual.keys() != expected.keys():
        return Gap(math.inf, f"the outputs are {sorted(actual)} instead of {sorted(expected)}")
    if name := not_finite(actual) or not_finite(expected):
        return Gap(math.inf, f"the output {name!r} holds NaN or infinity")
    return None


def largest_gap(actual: Row, expected: Row) -> Gap:
    def gap(name: str) -> Gap:
        got, want = actual[name], expected[name]
        if got.shape != want.shape or (got.dtype.kind == "f") != (want.dtype.kind == "f"):
            kinds = [f"{array.dtype}{list(array.shape)}" for array in (got, want)]
            return Gap(math.inf, f"the output {name!r} is {kinds[0]} instead of {kinds[1]}")
        if math.isinf(error := relative_error(got, want)):
            return Gap(error, f"the output {name!r} should be all zeros")
        return Gap(error, f"the output {name!r}")

    return max(map(gap, expected), default=Gap(math.inf, "the model has no outputs"))
