"""Refusing to ship other weights than the ones that were last built, as when CHECKPOINT is forgotten."""

from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError
from torchcrate.builder.export.types import Export, default_tag
from torchcrate.builder.image.engine import docker_api
from torchcrate.builder.image.metadata import ModelFacts
from torchcrate.builder.reference import Reference
from torchcrate.serving.folder import Weights


def refuse_other_model(reference: Reference, export: Export) -> None:
    """Compare with the image last built under this name, with or without its registry."""
    wanted = ModelFacts.of(export.folder)
    built = _last_built(reference)
    for name, facts in built.items():
        if mismatch := _mismatch(name, facts, wanted):
            raise InputError(
                mismatch,
                "Repeat the settings that it was built with (is CHECKPOINT missing?). If the change is "
                "meant, run `torchcrate image` with the new settings first, or set REPLACE=1.",
            )
    if not built and reference.tag != (usual := default_tag(export.folder.info)):
        # A new TAG may well be meant for new weights, so this is no reason to refuse.
        built = _last_built(replace(reference, tag=usual))
    for name, facts in built.items():
        if mismatch := _mismatch(name, facts, wanted):
            progress.warn("%s\nIs CHECKPOINT missing?", mismatch)
        elif facts.labels_key != wanted.labels_key:
            progress.warn("The local image %s has other class names. Is LABELS missing?", name)


def _last_built(reference: Reference) -> dict[Reference, ModelFacts]:
    bare = replace(reference, host=None, repository=reference.repository.rpartition("/")[2])
    local = docker_api.connect()
    built: dict[Reference, tuple[datetime, ModelFacts]] = {}
    for name in dict.fromkeys([reference, bare]):
        if found := local.find(str(name)):
            with suppress(InputError):
                facts = ModelFacts.from_labels(docker_api.labels_of(found), str(name))
                built[name] = _tagged_at(found), facts
    last = max((time for time, _ in built.values()), default=None)
    return {name: facts for name, (time, facts) in built.items() if time == last}


def _tagged_at(image: dict[str, Any]) -> datetime:
    """Where the engine does not say, both names count as the last."""
    try:
        return datetime.fromisoformat(image["Metadata"]["LastTagTime"]).astimezone(UTC)
    except (KeyError, TypeError, ValueError, OverflowError):
        return datetime.min.replace(tzinfo=UTC)


def _mismatch(name: Reference, built: ModelFacts, wanted: ModelFacts) -> str | None:
    def describe(weights: Weights) -> str:
        return f"{weights.source} (sha256 {weights.sha256[:12]})"

    before, now = asdict(built.recipe), asdict(wanted.recipe)
    changes = [(key, before[key], now[key]) for key in before if before[key] != now[key]]
    if built.weights.sha256 != wanted.weights.sha256:
        changes.insert(0, ("weights", describe(built.weights), describe(wanted.weights)))
    lines = [f"  {what}: the image has {old}, the settings give {new}" for what, old, new in changes]
    title = f"The local image {name} was built from other weights or another recipe than these settings give:"
    return "\n".join([title, *lines]) if lines else None
