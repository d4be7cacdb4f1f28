"""Weights that lie in a file, the user's or Hugging Face's, and what came with them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import hub, recipes
from torchcrate.builder.sources.checkpoint.fit import Head, fit
from torchcrate.builder.sources.checkpoint.read import Checkpoint, read_checkpoint
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.labels import labels_from
from torchcrate.builder.sources.weights import File, Hub, WeightsSpec
from torchcrate.preprocessing.recipe import Recipe


@dataclass(frozen=True)
class Stored:
    checkpoint: Checkpoint
    key: str | None
    source: str
    licence: str | None = None
    recipe: Recipe | None = None
    labels: tuple[str, ...] | None = None

    def into(self, draft: Draft, head: Head | None = None, training_only: tuple[str, ...] = ()) -> Draft:
        module, notes = fit(draft.module, self.checkpoint, self.key, head, training_only)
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
            notes=[*draft.notes, *notes],
        )


def read_stored(weights: WeightsSpec, settings: ModelSettings, revisions: Mapping[str, str]) -> Stored | None:
    if isinstance(weights, File):
        checkpoint = read_checkpoint(weights.path, settings.allow_pickle)
        return Stored(
            checkpoint, settings.checkpoint_key, "checkpoint", labels=_first(checkpoint.class_lists)
        )
    if not isinstance(weights, Hub):
        return None
    snapshot = hub.fetch(
        weights.repo, hub.commit_of(weights.repo, weights.revision, revisions), weights.sha256
    )
    config = snapshot.config
    timm_config = config.get("pretrained_cfg", config)
    return Stored(
        read_checkpoint(snapshot.weights, settings.allow_pickle),
        settings.checkpoint_key,
        snapshot.source,
        snapshot.licence,
        recipes.from_timm(timm_config),
        _first(config.get(key) for key in ("label_names", "labels", "id2label")),
    )


def _first(class_lists: Iterable[Any]) -> tuple[str, ...] | None:
    for candidate in class_lists:
        with suppress(ValueError):
            return labels_from(candidate)
    return None
