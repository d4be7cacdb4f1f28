"""From settings to a verified model folder: export, accuracy gate, OUT_DIR. Each skips what is cached."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from torchcrate.builder.errors import InputError
from torchcrate.builder.export import out_dir
from torchcrate.builder.export.accuracy import gate
from torchcrate.builder.export.cached import export_model, export_module
from torchcrate.builder.export.types import Export
from torchcrate.builder.image.lockfile import Lock
from torchcrate.builder.settings import Settings
from torchcrate.builder.settings.resolve import GROUPS
from torchcrate.builder.sources import source_of
from torchcrate.builder.workflows import report

if TYPE_CHECKING:
    from torch import nn


def publish_export(settings: Settings, exported: Export | None = None) -> Export:
    exported = exported or verified_export(settings)
    out_dir.publish(
        settings.output.out_dir, exported, report.details(settings, exported), inputs_of(settings)
    )
    return exported


def verified_export(settings: Settings, module: "nn.Module | None" = None) -> Export:
    """The model folder of MODEL, or of `module`, in the cache. OUT_DIR is not touched."""
    check_out_dir(settings)
    exported = ungated_export(settings) if module is None else export_module(module, settings.model)
    accuracy = gate(exported, settings.gate)
    return replace(exported, report={**exported.report, "accuracy": accuracy}) if accuracy else exported


def ungated_export(settings: Settings) -> Export:
    return export_model(settings.model, pinned_revisions(settings.output.lock_file))


def pinned_revisions(lock_file: Path) -> dict[str, str]:
    return (Lock.read(lock_file) or Lock()).weights


def check_out_dir(settings: Settings) -> None:
    out_dir.check(settings.output.out_dir, settings.model, inputs_of(settings))


def inputs_of(settings: Settings) -> dict[str, Path]:
    """The user's files that a command reads, and so must not overwrite."""
    inputs = {
        name.removesuffix("_folder").upper(): value
        for group in GROUPS
        for name, value in getattr(settings, group)
        if isinstance(value, Path) and name != "out_dir"
    }
    with suppress(InputError):  # A module in memory has no MODEL, and the export reports a wrong one.
        if path := source_of(settings.model).input_path:
            inputs["MODEL"] = path
    if settings.config:
        inputs["CONFIG"] = settings.config
    if settings.image.template:
        inputs["TEMPLATE's files"] = settings.image.template.parent / "files"
    if settings.push.cosign_key and os.access(key := settings.push.cosign_key, os.F_OK):
        inputs["COSIGN_KEY"] = Path(key)
    return inputs
