"""torchvision's classifiers, detectors and segmenters, by name."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from torchcrate.builder import cache
from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import recipes, weights
from torchcrate.builder.sources.base import Revisions, Source, refuse_weight_arguments
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.from_torchvision import zoo
from torchcrate.builder.sources.weights import Hub, Named, Random, WeightsSpec

# Apache-2.0, more accurate than torchvision's first weights, and they load strictly into its classes.
DEFAULT_WEIGHTS = {
    "resnet18": Hub(
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    "resnet50": Hub(
        "timm/resnet50.a1_in1k",
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
}


@dataclass(frozen=True)
class Torchvision(Source):
    syntax = "a torchvision name such as resnet50"
    architecture: str

    @classmethod
    def recognise(cls, text: str) -> Self | None:
        return cls(name) if (name := _zoo_name(text)) else None

    @classmethod
    def known_names(cls) -> Iterable[str]:
        return zoo.MODELS

    @property
    def name(self) -> str:
        return self.architecture

    def weights(self, settings: ModelSettings) -> WeightsSpec:
        if settings.weights is None and settings.checkpoint is None and self.name in DEFAULT_WEIGHTS:
            return DEFAULT_WEIGHTS[self.name]
        return weights.parse(settings) or _named(self.name, settings.weights or "DEFAULT")

    def check(self, settings: ModelSettings) -> None:
        refuse_weight_arguments(settings)
        _check_size(settings, self.name, self.weights(settings))

    def fingerprint(self, settings: ModelSettings, revisions: Revisions) -> object:
        if isinstance(chosen := self.weights(settings), Named):
            published = zoo.MODELS[self.name].weights[chosen.name]
            # A file that is yet to be downloaded will be the published one.
            found = cache.file_sha256(published.path) if published.path.is_file() else None
            if found and not found.startswith(published.hash_prefix):
                return [self.name, found]
        return self.name

    def load(self, settings: ModelSettings, revisions: Revisions) -> Draft:
        from torchcrate.builder.sources.from_torchvision import build

        return build.draft(self.name, self.weights(settings), settings, revisions)


def _zoo_name(text: str) -> str | None:
    """`ResNet-50` and `torchvision:resnet50` are resnet50. Between digits a separator counts: 1_6gf, 16gf."""

    def letters(name: str) -> str:
        return re.sub(r"[\s_/-]", "", re.sub(r"(?<=\d)[\s_/-](?=\d)", ".", name.lower()))

    wanted = letters(text).removeprefix("torchvision:")
    return next((name for name in zoo.MODELS if letters(name) == wanted), None)


def _named(model: str, text: str) -> Named:
    architecture = zoo.MODELS[model]
    name = text.upper().removeprefix(f"{model.upper()}_WEIGHTS.")
    if name == "DEFAULT":
        return Named(architecture.default)
    if name not in architecture.weights:
        raise InputError(
            f"WEIGHTS={text!r}: {model} has no such weights.",
            f"Choose {', '.join(architecture.weights)}, DEFAULT, hf:OWNER/REPO or none, or set CHECKPOINT.",
        )
    return Named(name)


def _check_size(settings: ModelSettings, name: str, chosen: WeightsSpec) -> None:
    architecture = zoo.MODELS[name]
    named = chosen.name if isinstance(chosen, Named) else architecture.usual
    native = architecture.weights[named].size
    size = settings.image_size or (native, native)
    argument = zoo.size_argument(name)
    # Other weights may have been trained at another size, which only loading them shows.
    is_known = isinstance(chosen, Named | Random) and argument not in (settings.model_args or {})
    if argument and is_known and size != (native, native):
        raise InputError(
            f"{name} cannot take IMAGE_SIZE={size_text(size)}: it is built for one size.",
            f"Use IMAGE_SIZE={native}.",
        )
    if min(size) < architecture.min_size:
        raise InputError(
            f"{name} cannot take IMAGE_SIZE={size_text(size)}: it is too small.",
            f"Use IMAGE_SIZE={architecture.min_size} or more; it was made for {native}.",
        )
    if not argument:
        recipes.check_resize(settings, size)
