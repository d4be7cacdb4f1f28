"""transformers' models, as `hf:OWNER/REPO[@REVISION]` or a folder from `save_pretrained`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torchcrate.builder import cache
from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import hub, weights
from torchcrate.builder.sources.base import Revisions, Source, require_extra
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.from_transformers import files
from torchcrate.builder.sources.weights import Hub, Own, WeightsSpec


@dataclass(frozen=True)
class Transformers(Source):
    syntax = "hf:OWNER/REPO, a save_pretrained folder"
    reads_own_weights = True
    where: Hub | Path

    @classmethod
    def recognise(cls, text: str) -> Self | None:
        if text.lower().startswith("hf:"):
            return cls(weights.on_hub(text, "MODEL", "hf:google/vit-base-patch16-224"))
        found = (weights.existing_file(f"{text}/{name}") for name in (files.CONFIG, files.ADAPTER))
        return next((cls(file.parent) for file in found if file), None)

    @property
    def name(self) -> str:
        return self.where.repo.partition("/")[2] if isinstance(self.where, Hub) else self.where.resolve().name

    @property
    def input_path(self) -> Path | None:
        return self.where if isinstance(self.where, Path) else None

    def weights(self, settings: ModelSettings) -> WeightsSpec:
        given = {
            "WEIGHTS": settings.weights and settings.weights.upper() != "DEFAULT",
            "CHECKPOINT": settings.checkpoint,
            "CHECKPOINT_KEY": settings.checkpoint_key,
            "MODEL_ARGS": settings.model_args,
        }
        if name := next((name for name, value in given.items() if value), None):
            raise InputError(
                f"{name} is set, and MODEL={settings.model} brings its own weights and configuration.",
                f"Leave {name} out. Save a model that you changed, and its image processor, with "
                "save_pretrained, and give that folder as MODEL.",
            )
        return self.where if isinstance(self.where, Hub) else Own()

    def check(self, settings: ModelSettings) -> None:
        if isinstance(self.where, Hub) and self.where.repo.lower().startswith("timm/"):
            raise InputError(
                f"MODEL={settings.model} is one of timm's models.", f"Use MODEL=timm:{self.name}."
            )
        require_extra("transformers", settings)

    def fingerprint(self, settings: ModelSettings, revisions: Revisions) -> object:
        if isinstance(self.where, Hub):
            return None  # the weights' commit stands for every file
        found = files.in_folder(self.where, settings.trust_remote_code)
        return {name: cache.file_sha256(found.folder / name) for name in found.names}

    def load(self, settings: ModelSettings, revisions: Revisions) -> Draft:
        if isinstance(self.where, Hub):
            commit = hub.commit_of(self.where.repo, self.where.revision, revisions)
            found = files.on_hub(self.where.repo, commit, settings.trust_remote_code)
        else:
            found = files.in_folder(self.where, settings.trust_remote_code)
        from torchcrate.builder.sources.from_transformers import build

        return build.draft(found, settings)
