"""A whole model from `torch.save(model)`, alone or inside a dict."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torchcrate.builder import cache
from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import pickled
from torchcrate.builder.sources.base import Revisions, Source
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.weights import File, Own, Random, WeightsSpec, existing_file


@dataclass(frozen=True)
class PickledModule(Source):
    syntax = "a pickled module"
    runs_user_code = True
    path: Path
    model_class: str

    @classmethod
    def recognise(cls, text: str) -> Self | None:
        return (
            cls(path, name) if (path := existing_file(text)) and (name := pickled.model_class(path)) else None
        )

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def input_path(self) -> Path:
        return self.path

    def weights(self, settings: ModelSettings) -> WeightsSpec:
        """The file is its own checkpoint, so what it states beside the model counts."""
        chosen = super().weights(settings)
        return File(self.path) if isinstance(chosen, Own | Random) else chosen

    def check(self, settings: ModelSettings) -> None:
        if settings.model_args:
            raise InputError("A pickled model takes no MODEL_ARGS.", "Leave MODEL_ARGS out.")
        pickled.require_consent(
            settings,
            f"a whole pickled model ({self.model_class})",
            "have its state_dict() saved, and give MODEL=file.py:factory with that as CHECKPOINT",
        )

    def fingerprint(self, settings: ModelSettings, revisions: Revisions) -> object:
        return cache.file_sha256(self.path)

    def load(self, settings: ModelSettings, revisions: Revisions) -> Draft:
        from torchcrate.builder.sources.from_pickle import build
        from torchcrate.builder.sources.stored import read_stored

        self.check(settings)
        chosen = self.weights(settings)
        key = settings.checkpoint_key if chosen == File(self.path) else None
        draft = build.draft(self.path, self.model_class, key)
        stored = read_stored(chosen, settings, revisions)
        return stored.into(draft) if stored else draft
