"""The Source protocol. Only `load` may import torch, so that a mistake is refused at once."""

import importlib.util
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import ClassVar, Protocol, Self

from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import weights
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.weights import WeightsSpec

# The commit that the lock file pins, by Hugging Face repository.
Revisions = Mapping[str, str]
_WEIGHT_ARGUMENTS = {"weights", "weights_backbone", "pretrained", "pretrained_backbone", "checkpoint_path"}


class Source(Protocol):
    """An instance stands for one value of MODEL."""

    syntax: ClassVar[str]  # how MODEL names such a model, for messages
    # Such code can consult anything, so the model is exported on every run.
    runs_user_code: ClassVar[bool] = False
    # MODEL names a weights file too, so IGNORE_WEIGHTS applies without a CHECKPOINT.
    reads_own_weights: ClassVar[bool] = False

    @classmethod
    def recognise(cls, text: str) -> Self | None:
        """None if MODEL=`text` is not of this source."""

    @classmethod
    def known_names(cls) -> Iterable[str]:
        """Offered as near matches for a MODEL that no source recognises."""
        return ()

    @property
    def name(self) -> str:
        """The default for NAME."""

    @property
    def input_path(self) -> Path | None:
        """The user's file or folder that MODEL names."""
        return None

    def weights(self, settings: ModelSettings) -> WeightsSpec:
        return weights.parse(settings) or weights.own(settings)

    def check(self, settings: ModelSettings) -> None:
        """Raise InputError for settings that cannot work."""
        return

    def fingerprint(self, settings: ModelSettings, revisions: Revisions) -> object:
        """JSON values that change with the model. Settings, checkpoints and packages are covered already."""
        return settings.model

    def load(self, settings: ModelSettings, revisions: Revisions) -> Draft:
        """Build the model and put its weights in. Runs in a worker."""


def require_extra(package: str, settings: ModelSettings) -> None:
    if importlib.util.find_spec(package) is None:
        raise InputError(
            f"MODEL={settings.model} needs {package}, which is not installed.",
            f"Install it with `pip install 'torchcrate[{package}]'`.",
        )


def refuse_weight_arguments(settings: ModelSettings) -> None:
    """For a library whose builders would download weights that no lock file pins."""
    if clashes := _WEIGHT_ARGUMENTS.intersection(settings.model_args or {}):
        raise InputError(f"MODEL_ARGS cannot set {min(clashes)}.", "Use WEIGHTS or CHECKPOINT instead.")
