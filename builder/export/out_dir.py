"""The copy of a model folder in OUT_DIR, with its report."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from torchcrate.builder import cache, ownership, progress, worker
from torchcrate.builder.errors import InputError, TorchcrateError
from torchcrate.builder.export import formats
from torchcrate.builder.export.types import Export, folder_name
from torchcrate.builder.ownership import Inputs
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources.naming import model_name
from torchcrate.serving import runtimes
from torchcrate.serving.errors import FolderError, ServingError
from torchcrate.serving.folder import INFO_FILE, ModelFolder

REPORT_FILE = "report.json"
_OPTION = "OUT_DIR or NAME"


def check(out_dir: Path, model: ModelSettings, inputs: Inputs) -> None:
    """Refuse what is plain before the export."""
    nearest = next(path for path in (out_dir, *out_dir.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"OUT_DIR={out_dir}: {nearest} is a file.", "Name a folder.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"OUT_DIR={out_dir}: this user cannot write in {nearest}.", "Name another folder.")
    if (artifact := _foreseen_artifact(out_dir, model)) and (target := artifact.parent).exists():
        with _locked(target):
            # In a folder of ours, what may be replaced depends on the new files.
            if not (record := ownership.Record(target)).hashes and not _opened(target):
                record.refuse_others([artifact.name, INFO_FILE], inputs, _OPTION)


def _foreseen_artifact(out_dir: Path, model: ModelSettings) -> Path | None:
    """Without IMAGE_SIZE, only the export tells the folder's name."""
    if not (model.image_size and (model.model or model.name)):
        return None
    stem = f"{model_name(model)}_{model.device}_{size_text(model.image_size)}_{model.batch_size}"
    usual = ("fp32", runtimes.formats()[0], *runtimes.names_for(model.format)[:1])
    extras = [word for word in (model.precision, model.format, model.runtime) if word and word not in usual]
    return out_dir / "_".join([stem, *extras]) / (stem + formats.named(model.format).suffix)


def artifact_path(out_dir: Path, export: Export) -> Path:
    return out_dir / folder_name(export.folder.info) / export.folder.info.file


def check_folder(out_dir: Path, export: Export, inputs: Inputs) -> None:
    """Refuse now what `publish` would."""
    target = artifact_path(out_dir, export).parent
    with _locked(target):
        _changes(export, target, inputs)


def publish(out_dir: Path, export: Export, report: Mapping[str, Any], inputs: Inputs) -> None:
    """Other files in the folder stay. It never holds a mix of two models with a `model.json`."""
    target = artifact_path(out_dir, export).parent
    with _locked(target):
        record, changed = _changes(export, target, inputs)
        target.mkdir(parents=True, exist_ok=True)
        names = [source.name for source in _sources(export)]
        record.adopt(set(names) - {source.name for source in changed})
        if changed:
            unused = record.hashes.keys() - {*names, REPORT_FILE}
            others = [target / name for name in unused if record.owns(name)]
            needed = ownership.inputs_among(others, inputs)
            outdated = [file for file in others if file not in needed]
            _replace({*changed, export.folder.path / INFO_FILE}, outdated, record)
        # A report that also tells of the image is worth more than one of the export alone.
        if changed or "image" in report or not (target / REPORT_FILE).exists():
            with record.writing([REPORT_FILE]):
                cache.write_atomically(target / REPORT_FILE, json.dumps(report, indent=1, default=str) + "\n")
        elif not (target / ownership.RECORD_FILE).exists():
            record.save()


def _locked(target: Path) -> AbstractContextManager[None]:
    return cache.locked(f"output-{cache.key_of(target.resolve())}")


def _sources(export: Export) -> list[Path]:
    return [export.folder.model_file, *export.folder.companions]


def _changes(export: Export, target: Path, inputs: Inputs) -> tuple[ownership.Record, list[Path]]:
    """The folder's record, and the files to copy. Raises if one would replace a file of the user's."""
    changed = [source for source in _sources(export) if not _same(source, target / source.name)]
    written = {source.name for source in changed} | {REPORT_FILE} | ({INFO_FILE} if changed else set())
    ownership.refuse_inputs([target / name for name in sorted(written)], inputs, _OPTION)
    record = ownership.Record(target)
    if not record.hashes:
        report = _report_in(target)
        record.adopt([REPORT_FILE] if report else [])
        if changed and (earlier := _opened(target)):
            record.adopt(file.name for file in _as_exported(earlier, report))
    at_risk = [source.name for source in changed if not _is_cut_short(source, target / source.name)]
    record.refuse_others([*at_risk, REPORT_FILE], {}, _OPTION)
    return record, changed


def _same(source: Path, copy: Path) -> bool:
    return copy.is_file() and cache.file_sha256(source) == cache.file_sha256(copy)


def _is_cut_short(source: Path, copy: Path) -> bool:
    """Such a copy holds nothing that the whole file lacks."""
    if not copy.is_file():
        return False
    with source.open("rb") as whole, copy.open("rb") as part:
        return all(chunk == whole.read(len(chunk)) for chunk in iter(lambda: part.read(1 << 20), b""))


def _opened(target: Path) -> ModelFolder | None:
    with suppress(FolderError, RecursionError):
        return ModelFolder.open(target) if target.is_dir() else None
    return None


def _report_in(target: Path) -> dict[str, Any]:
    """Empty unless it is one of ours."""
    with suppress(OSError, ValueError, RecursionError):
        report = json.loads((target / REPORT_FILE).read_bytes())
        if isinstance(report, dict) and {"artifact", "method", "verification"} <= report.keys():
            return report
    return {}


def _as_exported(folder: ModelFolder, report: Mapping[str, Any]) -> tuple[Path, ...]:
    """With no record of a folder, its report and its own proof tell whether a file was swapped."""
    labels = folder.info.labels
    if report and report.get("labels_key") != (cache.key_of(labels) if labels else None):
        return ()
    files, info_alone = (folder.model_file, *folder.companions), (folder.path / INFO_FILE,)
    if not all(file.is_file() for file in files):
        return info_alone
    if report.get("file_size") not in (None, folder.model_file.stat().st_size):
        return info_alone
    key = cache.key_of([cache.file_sha256(file) for file in files])
    if not cache.recall("outputs", key):
        title = f"Checking the earlier export in {folder.path}"
        with progress.step(title), suppress(TorchcrateError, ServingError):
            cache.remember("outputs", key, worker.call(f"{__name__}:passes_self_check", folder.path))
    return files if cache.recall("outputs", key) else info_alone


def passes_self_check(path: Path) -> bool:
    """Runs in a worker."""
    from torchcrate.serving.checks import selfcheck

    folder = ModelFolder.open(path)
    return bool(selfcheck.check(runtimes.load(folder, "cpu"), folder).passed)


def _replace(sources: set[Path], outdated: list[Path], record: ownership.Record) -> None:
    target = record.folder
    staged = {source.name: target / f".{source.name}.partial" for source in sources}
    try:
        for source in sources:
            staged[source.name].unlink(missing_ok=True)
            shutil.copyfile(source, staged[source.name])
        with record.writing(staged):
            for file in (target / INFO_FILE, *outdated):
                file.unlink(missing_ok=True)
            for name in sorted(staged, key=lambda name: name == INFO_FILE):
                staged[name].replace(target / name)
    finally:
        for partial in staged.values():
            partial.unlink(missing_ok=True)
