"""What the self-check and the server need from a model file, whatever its format."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Batch = NDArray[np.float32]
# One picture's outputs, by the names in `ModelInfo.outputs`, without the batch dimension.
Row = dict[str, NDArray[Any]]


class Model(Protocol):
    """A loaded model. One thread calls it at a time."""

    @property
    def device(self) -> str:
        """ "cpu" or "cuda"."""

    @property
    def device_name(self) -> str:
        """For people: "cpu", or the GPU's product name."""

    def run(self, batch: Batch) -> list[Row]:
        """Take normalised NCHW float32 and give a row a picture; floats come back as float32."""

    def exact(self) -> AbstractContextManager[None]:
        """Turn off arithmetic that trades accuracy for speed (TF32), for a check."""

    def speed_ups(self) -> list["SpeedUp"]:
        """What may make this model faster on its device, in the order to try."""

    def healthy(self) -> bool:
        """False once the device is lost for good."""


@dataclass(frozen=True)
class SpeedUp:
    """`apply` returns a new model and leaves the given one usable, in case the new one fails its check."""

    name: str
    apply: Callable[[Model], Model]
    default: bool = True
