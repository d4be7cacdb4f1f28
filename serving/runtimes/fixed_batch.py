"""Runs any number of pictures through a file that takes one batch size only."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.runtimes.base import Model, SpeedUp


@dataclass(frozen=True)
class FixedBatch:
    """A Model. Whatever does not depend on the batch size is the wrapped model's."""

    model: Model
    size: int

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def run(self, batch: Batch) -> list[Row]:
        rows: list[Row] = []
        for start in range(0, len(batch), self.size):
            part = batch[start : start + self.size]
            # Copies of a real picture, since a model may make NaN of an empty one.
            padded = part[np.arange(self.size) % len(part)]
            rows += self.model.run(padded)[: len(part)]
        return rows

    def speed_ups(self) -> list[SpeedUp]:
        def outside(inner: SpeedUp) -> SpeedUp:
            def apply(model: Model) -> Model:
                assert isinstance(model, FixedBatch)
                return replace(model, model=inner.apply(model.model))

            return replace(inner, apply=apply)

        return [outside(speed_up) for speed_up in self.model.speed_ups()]
