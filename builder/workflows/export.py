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
from torchcrate.builder.export.types import Export, Packages
from torchcrate.builder.image.lockfile import Lock
from torchcrate.builder.image.wheels import requirements, user_packages
from torchcrate.builder.image.wheels.indexes import Indexes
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
    lock = Lock.read(settings.output.lock_file) or Lock()
    packages = user_packages_for(settings, lock)
    if module is None:
        exported = export_model(settings.model, lock.weights, packages)
    else:
        exported = export_module(module, settings.model, packages)
    accuracy = gate(exported, settings.gate)
    return replace(exported, report={**exported.report, "accuracy": accuracy}) if accuracy else exported


def ungated_export(settings: Settings) -> Export:
    """The model alone, to be timed: hooks are no part of that."""
    model = settings.model
    if model.hooks or model.requirements:
        model = model.model_copy(update={"hooks": None, "requirements": None})
    return export_model(model, pinned_revisions(settings.output.lock_file))


def user_packages_for(settings: Settings, lock: Lock) -> Packages:
    """REQUIREMENTS, ready for the workers. The lock's versions come first, as the image will have those."""
    listed, image = requirements.read(settings.model.requirements), settings.image
    pinned = lock.user_versions(listed, image.base.python_version) if listed else {}
    with requirements.blamed(settings.model.requirements):
        return user_packages.for_this_machine(listed, Indexes(image.package_index), pinned, image.refresh)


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
