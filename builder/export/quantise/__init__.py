"""PRECISION=int8: a stage after the verified fp32 export, hooks included. Imports no model library."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchcrate.builder import cache, progress, worker
from torchcrate.builder.errors import InputError
from torchcrate.builder.export.types import Export
from torchcrate.builder.settings.model import MIN_AGREEMENT, ModelSettings
from torchcrate.serving import runtimes, tasks
from torchcrate.serving.folder import ModelFolder, Precision

PRECISION: Precision = "int8"
_MOST_PICTURES = 2000
_FOLDER, _REPORT = "model", "report.json"


def export(settings: ModelSettings, exported: Callable[[ModelSettings], Export], software: str) -> Export:
    """`exported` gives the export for other settings. `software` changes with any code that takes part."""
    pictures = _checked_pictures(settings)
    plain = exported(unquantised(settings))
    folder, environment = plain.folder, plain.packages.environment
    _require_gate(folder.info.task)
    content = list(pictures)
    if folder.info.hooks:  # they can consult anything, so the key covers what they make of the pictures
        content = worker.call(f"{__name__}.pictures:digests", folder, [*pictures.values()], **environment)
    own_files = {file.name: cache.file_sha256(file) for file in (folder.model_file, *folder.companions)}
    key = cache.key_of(PRECISION, own_files, content, settings.min_agreement, software)

    def fill(path: Path) -> None:
        cache.require_space(path, 3 * folder.model_file.stat().st_size, "quantising")
        arguments = (folder, [*pictures.values()], settings.min_agreement, path / _FOLDER, software)
        with progress.step(f"Quantising {folder.info.name}"):
            report = worker.call(f"{__name__}.run:write_folder", *arguments, **environment)
        (path / _REPORT).write_text(json.dumps(report))

    entry = cache.entry("models", key, fill)
    report = plain.report | json.loads((entry / _REPORT).read_bytes())
    return Export(ModelFolder.open(entry / _FOLDER), report, plain.packages)


def unquantised(settings: ModelSettings) -> ModelSettings:
    """Those of the export that comes first. It shares its place in the cache with a plain fp32 build."""
    precision = "fp32" if settings.precision == PRECISION else settings.precision
    return settings.model_copy(
        update={"precision": precision, "calibrate": None, "min_agreement": MIN_AGREEMENT}
    )


def describe(found: dict[str, Any]) -> list[str]:
    """The report's `int8`, in a few lines."""
    left_out, speed = found["left_in_fp32"], found["images_per_second"]
    names = f": {', '.join(left_out)}" if left_out else ""
    return [
        describe_agreement(found),
        f"{len(left_out)} of {found['layers']} layers left in fp32{names}",
        f"{speed[PRECISION] / speed['fp32']:.1f} times the speed of fp32, in a short run as it was quantised",
    ]


def describe_agreement(found: dict[str, Any]) -> str:
    return (
        f"{found['agreement']:.1%} keep their fp32 class on {found['runtime']}: {found['agreeing']} of "
        f"{found['held_out']} confident held-out pictures (at least {found['minimum']:.1%} must)"
    )


def _checked_pictures(settings: ModelSettings) -> dict[str, Path]:
    """Refuse what is plain before the export. The pictures are sorted by their hashes, not their names."""
    from torchcrate.builder.export.accuracy import files  # it imports Pillow

    if settings.device != "cpu" or not _runs_it(settings.format):
        able = " or ".join(f"FORMAT={name}" for name in runtimes.formats() if _runs_it(name))
        raise InputError(
            f"PRECISION=int8 does not go with FORMAT={settings.format} DEVICE={settings.device}.",
            f"Use {able} DEVICE=cpu; for a GPU, PRECISION=fp16.",
        )
    if settings.task:
        _require_gate(settings.task)
    if (root := settings.calibrate) is None:
        raise InputError(
            "PRECISION=int8 needs pictures, to choose its ranges and to check its answers.",
            "Set CALIBRATE to a folder with a few hundred of those that the model will see. "
            "They need no labels.",
        )
    found = {}
    for file in filter(files.is_picture, files.under(root)):
        try:
            found[cache.file_sha256(file)] = file
        except OSError as error:
            raise InputError(
                f"CALIBRATE: cannot read {file}: {error.strerror}.", "Replace or remove that file."
            ) from error
    if not found:
        raise InputError(f"CALIBRATE={root} holds no pictures.", "Give a folder of JPEG or PNG files.")
    if len(found) > _MOST_PICTURES:
        progress.note("CALIBRATE: using %d of its %d pictures.", _MOST_PICTURES, len(found))
    return dict(sorted(found.items())[:_MOST_PICTURES])


def _runs_it(format: str) -> bool:
    return PRECISION in runtimes.for_format(format).precisions


def _require_gate(task: str) -> None:
    if not tasks.named(task).has_best_class:
        gated = " or ".join(f"TASK={name}" for name in tasks.TASKS if tasks.named(name).has_best_class)
        raise InputError(
            f"PRECISION=int8 can ruin a model, and there is no gate that would show it for the task {task}.",
            f"Use PRECISION=fp32, or {gated} if that is what the model does.",
        )
