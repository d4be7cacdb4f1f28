"""Weights that lie in a file, the user's or Hugging Face's, and what came with them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import hub, recipes
from torchcrate.builder.sources.checkpoint.fit import Head, fit
from torchcrate.builder.sources.checkpoint.read import Checkpoint, read_checkpoint
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.stated import files
from torchcrate.builder.sources.stated.pooling import ARGUMENTS, check_pooling
from torchcrate.builder.sources.stated.statements import Stated
from torchcrate.builder.sources.weights import File, Hub, WeightsSpec
from torchcrate.preprocessing.recipe import Recipe


@dataclass(frozen=True)
class Stored:
    checkpoint: Checkpoint
    settings: ModelSettings
    source: str
    statements: Stated
    licence: str | None = None
    labels: tuple[str, ...] | None = None
    # A timm `pretrained_cfg` that came with the weights.
    config: Mapping[str, Any] = field(default_factory=dict)

    @property
    def recipe(self) -> Recipe | None:
        return recipes.from_timm(self.config)

    def into(self, draft: Draft, head: Head | None = None, training_only: tuple[str, ...] = ()) -> Draft:
        settings = self.settings
        ignore = tuple(filter(None, map(str.strip, (settings.ignore_weights or "").split(","))))
        module, notes = fit(
            draft.module, self.checkpoint, settings.checkpoint_key, head, training_only, ignore
        )
        # A pickled model is the one that was trained.
        if draft.source != "checkpoint" and not set(ARGUMENTS) & set(settings.model_args or ()):
            check_pooling(module, self.statements)
        return replace(
            draft,
            module=module,
            source=self.source,
            licence=self.licence,
            recipe=self.recipe or draft.recipe,
            is_certain=self.recipe is not None,
            labels=self.labels or draft.labels,
            has_own_labels=self.labels is not None,
            classes=draft.classes if module is draft.module else None,
            statements=self.statements,
            notes=[*draft.notes, *notes],
        )


def read_stored(weights: WeightsSpec, settings: ModelSettings, revisions: Mapping[str, str]) -> Stored | None:
    if isinstance(weights, File):
        path, config, source, licence = weights.path, files.config_beside(weights.path), "checkpoint", None
    elif isinstance(weights, Hub):
        commit = hub.commit_of(weights.repo, weights.revision, revisions)
        snapshot = hub.fetch(weights.repo, commit, weights.sha256)
        path, config, source, licence = snapshot.weights, snapshot.config, snapshot.source, snapshot.licence
    else:
        return None
    checkpoint = read_checkpoint(path, settings.allow_pickle)
    statements = Stated()
    for classes in checkpoint.class_lists:
        statements.add_classes(classes, "a list in the checkpoint")
    statements.add(checkpoint.content, "the checkpoint")
    statements.add(config, "config.json")
    statements.add(files.labels_config(settings), "LABELS")
    labels = statements.classes(is_settled=settings.labels is not None)
    # timm's first configurations had no section for it.
    timm_config = statements.section("pretrained_cfg") or (config if isinstance(weights, Hub) else {})
    return Stored(checkpoint, settings, source, statements, licence, labels, timm_config)
