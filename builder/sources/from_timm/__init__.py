"""timm's models, as `timm:NAME`."""

import re
from dataclasses import dataclass
from typing import Self

from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import hub, weights
from torchcrate.builder.sources.base import Revisions, Source, refuse_weight_arguments, require_extra
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.weights import Own, WeightsSpec


@dataclass(frozen=True)
class Timm(Source):
    syntax = "timm:NAME"
    architecture: str

    @classmethod
    def recognise(cls, text: str) -> Self | None:
        match = re.fullmatch(r"timm[:/]\s*([\w.-]+)", text, re.ASCII | re.I)
        return cls(match[1].lower()) if match else None

    @property
    def name(self) -> str:
        return self.architecture

    def weights(self, settings: ModelSettings) -> WeightsSpec:
        hint = "timm's weights are part of the name, as in timm:resnet50.a1_in1k."
        return weights.parse(settings) or weights.own(settings, hint)

    def check(self, settings: ModelSettings) -> None:
        refuse_weight_arguments(settings)
        require_extra("timm", settings)

    def fingerprint(self, settings: ModelSettings, revisions: Revisions) -> object:
        # Only timm knows the repository, and it is slow to import.
        pins = [dict(revisions), hub.generation()] if self.weights(settings) == Own() else []
        return [self.name, *pins]

    def load(self, settings: ModelSettings, revisions: Revisions) -> Draft:
        from torchcrate.builder.sources.from_timm import build

        return build.draft(self.name, self.weights(settings), settings, revisions)
