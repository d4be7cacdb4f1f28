"""A TorchScript file, with the settings of the model folder that it lies in."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from torchcrate.builder import cache
from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources.base import Revisions, Source
from torchcrate.builder.sources.checkpoint.kinds import kind_of
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.weights import Own, Random, WeightsSpec, existing_file
from torchcrate.serving.errors import FolderError
from torchcrate.serving.folder import INFO_FILE, ModelFolder, ModelInfo

_EXPORTED_SUFFIX = re.compile(r"_[gc]pu_\d+(?:x\d+)?_\d+$")


@dataclass(frozen=True)
class TorchScriptFile(Source):
    """Takes any file, so that one of another kind gets its advice."""

    syntax = "a TorchScript file"
    path: Path

    @classmethod
    def recognise(cls, text: str) -> Self | None:
        return cls(path) if (path := existing_file(text)) else None

    @property
    def name(self) -> str:
        return _EXPORTED_SUFFIX.sub("", self.path.stem)

    @property
    def input_path(self) -> Path:
        return self.path

    def weights(self, settings: ModelSettings) -> WeightsSpec:
        chosen = super().weights(settings)
        return Own() if chosen == Random() else chosen

    def check(self, settings: ModelSettings) -> None:
        if settings.model_args:
            raise InputError("A TorchScript file takes no MODEL_ARGS.", "Leave MODEL_ARGS out.")
        if kind_of(self.path) != "torchscript":
            raise InputError(
                f"MODEL={settings.model!r} is not a TorchScript file.",
                f"If it holds weights, name the architecture too: MODEL=resnet50 CHECKPOINT={self.path}.",
            )

    def fingerprint(self, settings: ModelSettings, revisions: Revisions) -> object:
        return [
            cache.file_sha256(file) for file in (self.path, self.path.with_name(INFO_FILE)) if file.is_file()
        ]

    def load(self, settings: ModelSettings, revisions: Revisions) -> Draft:
        from torchcrate.builder.sources.checkpoint.read import load_script
        from torchcrate.builder.sources.stored import read_stored

        draft = Draft(load_script(self.path), "torchscript")
        with suppress(FolderError):
            if (info := ModelFolder.open(self.path).info).file == self.path.name:
                draft = _as_exported(draft, info, settings)
        stored = read_stored(self.weights(settings), settings, revisions)
        return stored.into(draft) if stored else draft


def _as_exported(draft: Draft, info: ModelInfo, settings: ModelSettings) -> Draft:
    if info.hooks and not settings.hooks:
        draft.notes.append(
            "This file was exported with HOOKS, which it does not hold. Without them, the answers differ."
        )
    return replace(
        draft,
        source=info.weights.source,
        licence=info.weights.licence,
        task=info.task,
        recipe=info.recipe,
        is_certain=True,
        assumed=tuple(part for part, basis in (info.provenance or {}).items() if basis == "assumed"),
        labels=info.labels,
    )
