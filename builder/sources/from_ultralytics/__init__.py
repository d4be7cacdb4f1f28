"""Ultralytics YOLO: a checkpoint such as best.pt, or the TorchScript file that Ultralytics exports."""

import importlib.util
import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torchcrate.builder import cache
from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import pickled
from torchcrate.builder.sources.base import Revisions, Source, require_extra
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.from_torchscript import TorchScriptFile
from torchcrate.builder.sources.from_ultralytics import kinds
from torchcrate.builder.sources.weights import existing_file
from torchcrate.serving import tasks

_OWN_SETTINGS = ("weights", "checkpoint", "model_args", "forward_args")


@dataclass(frozen=True)
class UltralyticsCheckpoint(Source):
    syntax = "an Ultralytics checkpoint"
    path: Path
    model_class: str

    @classmethod
    def recognise(cls, text: str) -> Self | None:
        if (path := existing_file(text)) and (name := pickled.model_class(path) or "").startswith(
            "ultralytics."
        ):
            return cls(path, name.rpartition(".")[2])
        return None

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def input_path(self) -> Path:
        return self.path

    def check(self, settings: ModelSettings) -> None:
        kinds.check_class(self.path, self.model_class)
        _refuse_other_weights(settings)
        pickled.require_consent(
            settings, "an Ultralytics checkpoint", "ask its maker for `yolo export format=torchscript`'s file"
        )
        require_extra("ultralytics", settings)

    def fingerprint(self, settings: ModelSettings, revisions: Revisions) -> object:
        return cache.file_sha256(self.path)

    def load(self, settings: ModelSettings, revisions: Revisions) -> Draft:
        from torchcrate.builder.sources.from_ultralytics import build

        self.check(settings)
        return build.from_checkpoint(self.path, settings)


@dataclass(frozen=True)
class UltralyticsScript(TorchScriptFile):
    """With TASK=raw it is a TorchScript file like any other."""

    syntax = "its exported TorchScript"

    @classmethod
    def recognise(cls, text: str) -> Self | None:
        return cls(path) if (path := existing_file(text)) and _metadata(path) else None

    def check(self, settings: ModelSettings) -> None:
        super().check(settings)
        if settings.task != tasks.FALLBACK:
            kinds.check_export(self.path, _metadata(self.path))
            _refuse_other_weights(settings)

    def load(self, settings: ModelSettings, revisions: Revisions) -> Draft:
        if settings.task == tasks.FALLBACK:
            return super().load(settings, revisions)
        from torchcrate.builder.sources.from_ultralytics import build

        self.check(settings)
        has_library = importlib.util.find_spec("ultralytics") is not None
        return build.from_script(self.path, _metadata(self.path), settings, has_library)


def _metadata(path: Path) -> dict[str, Any]:
    """What Ultralytics stores in an exported file; empty for any other file."""
    with suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith("/extra/config.txt"):
                stored = json.loads(archive.read(name))
                if isinstance(stored, dict) and stored.get("author") == "Ultralytics":
                    return stored
    return {}


def _refuse_other_weights(settings: ModelSettings) -> None:
    if given := [name.upper() for name in _OWN_SETTINGS if getattr(settings, name)]:
        raise InputError(
            f"MODEL={settings.model} is a whole Ultralytics model, and takes no {given[0]}.",
            f"Leave {given[0]} out.",
        )
