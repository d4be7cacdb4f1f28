"""A toy source: `toy:GAIN` is a model that multiplies each channel's mean by GAIN."""

from dataclasses import dataclass

from torchcrate.builder.sources.base import Source
from torchcrate.preprocessing.recipe import Recipe


@dataclass(frozen=True)
class Toy(Source):
    syntax = "toy:GAIN"
    gain: int

    @classmethod
    def recognise(cls, text):
        return cls(int(text[4:])) if text.startswith("toy:") else None

    @property
    def name(self):
        return f"toy{self.gain}"

    def load(self, settings, revisions):
        from torch import nn

        from torchcrate.builder.sources.draft import Draft

        layer = nn.Linear(3, 3, bias=False)
        nn.init.eye_(layer.weight).data *= self.gain
        module = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), layer)
        recipe = Recipe((8, 8), (8, 8), "nearest", (0.0, 0.0, 0.0), (1.0, 1.0, 1.0), "stretch")
        return Draft(module, "toy", task="colour", recipe=recipe, is_certain=True)
