"""Interpolates a model's output at the picture's pixels, as torch's `interpolate` does.

The models' libraries use that function, and Pillow's filters give other values.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from torchcrate.preprocessing.recipe import Placement

_CUBIC = -0.75


@dataclass(frozen=True)
class Axis:
    """Where the answer's pixels lie among the output's cells, along the height or the width."""

    centres: NDArray[np.float64]  # of the pixels that the model saw; cell `i` covers i..i+1
    seen: slice  # those pixels
    first: int  # the cells that show the picture, rather than padding
    last: int

    @classmethod
    def of(
        cls, axis: int, placement: Placement, input_size: tuple[int, int], cells: int, pixels: int
    ) -> Self:
        start = placement.offset[axis] * cells / input_size[axis]
        length = placement.picture_size[axis] * placement.scale[axis] * cells / input_size[axis]
        centres = start + (np.arange(pixels) + 0.5) * (length / pixels)
        seen = slice(*np.searchsorted(centres, (0, cells)).tolist())
        first = min(max(round(start), 0), cells - 1)
        return cls(centres[seen], seen, first, min(max(round(start + length) - 1, first), cells - 1))

    def linear(self) -> "Taps":
        return self._taps(np.arange(2), cubic=False)

    def cubic(self) -> "Taps":
        return self._taps(np.arange(-1, 3), cubic=True)

    def _taps(self, steps: NDArray[Any], *, cubic: bool) -> "Taps":
        places = self.centres - 0.5
        cells = np.floor(places).astype(np.intp) + steps[:, None]
        far = np.abs(cells - places)
        weights = 1 - far
        if cubic:
            inner = ((_CUBIC + 2) * far - (_CUBIC + 3)) * far * far + 1
            weights = np.where(far <= 1, inner, _CUBIC * (((far - 5) * far + 8) * far - 4))
        return Taps(cells.clip(self.first, self.last), weights.astype(np.float32))


@dataclass(frozen=True)
class Taps:
    """Each pixel is a weighted sum of a few cells. Both arrays are (taps, pixels)."""

    cells: NDArray[np.intp]
    weights: NDArray[np.float32]

    def part(self, start: int, count: int) -> "Taps":
        return Taps(self.cells[:, start : start + count], self.weights[:, start : start + count])

    def along(self, axis: int, values: NDArray[Any]) -> NDArray[np.float32]:
        """`axis` counts from the end: -2 is the height, and -1 the width."""
        weights = self.weights.reshape(*self.weights.shape, *(1,) * (-1 - axis))
        total: NDArray[np.float32] = values.take(self.cells[0], axis) * weights[0]
        for cells, weight in zip(self.cells[1:], weights[1:], strict=True):
            total += values.take(cells, axis) * weight
        return total
