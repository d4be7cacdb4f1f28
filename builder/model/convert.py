"""Writes and verifies a model folder. This is the worker's side of an export."""

import importlib.metadata
import io
import sys
import textwrap
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import torchcrate
from torchcrate.builder import cache, progress
from torchcrate.builder.errors import InputError, StepError, TorchcrateError
from torchcrate.builder.model import formats, probes, quick_import
from torchcrate.builder.model.job import Job
from torchcrate.builder.model.naming import model_name
from torchcrate.builder.model.sources import load as sources
from torchcrate.builder.model.sources import spec
from torchcrate.builder.model.sources.loaded import Loaded
from torchcrate.builder.model.tolerances import tolerances_for
from torchcrate.builder.model.verify import Verified, verify
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.preprocessing.errors import PictureError
from torchcrate.preprocessing.pipeline import prepare
from torchcrate.serving import devices, stored_answer
from torchcrate.serving.backends.base import Row
from torchcrate.serving.backends.torchscript import fusers_restored, quietly
from torchcrate.serving.comparison import is_detections
from torchcrate.serving.folder import INFO_FILE, ModelFolder, ModelInfo, TensorSpec
from torchcrate.serving.tasks import answer

_ANSWER_FILE = "answer.json"


def from_settings(
    settings: ModelSettings, revisions: Mapping[str, str], name: str, sample: bytes, suffix: str, path: Path
) -> dict[str, Any]:
    """Fill the folder `path`. Returns the record that the cache keeps beside it."""
    with progress.step(f"Loading {name}"):
        if isinstance(spec.source_of(settings), spec.Torchvision):
            quick_import.import_torchvision()
        loaded = sources.load(settings, revisions)
    return {"report": write_folder(loaded, settings, name, sample, suffix, path)}


def from_module(
    module: torch.nn.Module, settings: ModelSettings, sample: bytes, suffix: str, path: Path
) -> dict[str, Any]:
    named = (
        settings
        if settings.name or settings.model
        else settings.model_copy(update={"name": type(module).__name__.lower()})
    )
    with torch.random.fork_rng(devices=[]), fusers_restored():
        report = write_folder(
            sources.from_module(module, named), named, model_name(named), sample, suffix, path
        )
    return {"report": report}


def write_folder(
    loaded: Loaded, settings: ModelSettings, name: str, sample: bytes, suffix: str, path: Path
) -> dict[str, Any]:
    """Converts `loaded.module` to the precision in place. Returns the report."""
    if loaded.takes_list and settings.precision != "fp32":
        raise InputError(
            f"PRECISION={settings.precision} does not suit torchvision's detectors: their boxes would lose "
            "pixels, and without a GPU their non-maximum suppression cannot run in it to be checked.",
            "Use PRECISION=fp32.",
        )
    try:
        prepared = prepare(sample, loaded.recipe, exact=True)
    except PictureError as error:
        raise InputError(f"SAMPLE_IMAGE cannot be prepared: {error}", "Give another picture.") from error
    chosen = formats.named(settings.format)
    path.mkdir()
    with torch.no_grad(), quietly():
        with progress.step("Running the eager model"):
            device = devices.choose("auto", settings.device)
            probed = probes.record(loaded, prepared.array, settings.batch_size, device)
            probabilities = probes.gives_probabilities(loaded, probed)
        expected = probed.sample.expected[0]
        job = Job(loaded, settings, torch.from_numpy(probed.pictures[:2].copy()), tuple(expected))
        if settings.precision != "fp32":
            loaded.module.to(job.dtype)
        cache.require_space(path, job.weight_bytes, "the model file")
        size = loaded.recipe.size
        draft = ModelInfo(
            name=name,
            file=f"{name}_{settings.device}_{size_text(size)}_{settings.batch_size}{chosen.suffix}",
            format=settings.format,
            method="",
            device=settings.device,
            precision=settings.precision,
            batch_size=settings.batch_size,
            task=loaded.task,
            recipe=loaded.recipe,
            labels=loaded.labels,
            input=TensorSpec("input", "float32", (-1, 3, *size)),
            outputs=_signature(probed, loaded),
            weights=loaded.weights,
            tolerances={},
            versions={},
            requires=(),
            sample=f"sample{suffix}",
            expected="expected.npz",
            probabilities=probabilities,
            answer=_ANSWER_FILE,
        )
        folder, written, verified, refusals = _first_that_verifies(job, ModelFolder(path, draft), probed)
    folder.sample_file.write_bytes(sample)
    _save_row(expected, folder.expected_file)
    stored = stored_answer.text_of(folder.info, expected, prepared.placement)
    (path / _ANSWER_FILE).write_text(stored, encoding="utf-8")
    (path / INFO_FILE).write_text(folder.info.to_json(), encoding="utf-8")
    why = {method: refusal.problem for method, refusal in refusals.items()}
    fallbacks = [f"Used METHOD={folder.info.method}, as {method} failed. {why[method]}" for method in why]
    scores = ["The model's scores stay between 0 and 1, so they are taken as probabilities."] * probabilities
    return {
        "device": verified.device,
        "device_name": verified.device_name,
        "error": verified.error,
        "tolerance": verified.tolerance,
        "tensors": verified.tensors,
        "batch_sizes": sorted({len(probe.batch) for probe in probed.seeded}),
        "portable": written.portable,
        "methods_failed": why,
        "notes": [*loaded.notes, *scores, *fallbacks, *written.notes],
        "prediction": answer(folder.info, verified.sample_row, prepared.placement),
    }


def _first_that_verifies(
    job: Job, draft: ModelFolder, probed: probes.Probes
) -> tuple[ModelFolder, formats.Written, Verified, dict[str, TorchcrateError]]:
    chosen = formats.named(job.settings.format)
    refusals: dict[str, TorchcrateError] = {}
    for method in chosen.methods(job):
        try:
            with progress.step(f"Writing {draft.info.file} ({method})"):
                written = chosen.write(job, method, draft.model_file)
            info = replace(
                draft.info,
                method=method,
                tolerances=tolerances_for(job.settings.precision, fixed_tf32=written.fixed_tf32),
                versions=_versions({"torch", "numpy", "pillow", *chosen.packages, *written.requires}),
                requires=written.requires,
            )
            folder = ModelFolder(draft.path, info)
            with progress.step("Comparing the file with the eager model"):
                return folder, written, verify(folder, job.module, probed), refusals
        except TorchcrateError as refusal:
            refusals[method] = refusal
    *earlier, last = refusals.values()
    if all(refusal.problem == last.problem for refusal in earlier):
        raise last
    reasons = (
        f"\nMETHOD={method}:\n{textwrap.indent(why.problem, '  ')}" for method, why in refusals.items()
    )
    raise StepError(f"No method gives a file that verifies.{''.join(reasons)}", last.remedy)


def _versions(packages: set[str]) -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in sorted(packages)}
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"torchcrate": torchcrate.__version__, "python": python, **versions}


def _signature(probed: probes.Probes, loaded: Loaded) -> tuple[TensorSpec, ...]:
    expected = probed.sample.expected[0]
    rows = [row for probe in probed.seeded for row in probe.expected]

    def shape(name: str) -> tuple[int, ...]:
        own = expected[name].shape
        if is_detections(expected, loaded.task) and own[:1] == expected["scores"].shape:
            return (-1, *own[1:])
        others = [row[name].shape for row in rows if name in row and row[name].ndim == len(own)]
        return tuple(side if all(o[axis] == side for o in others) else -1 for axis, side in enumerate(own))

    return tuple(TensorSpec(name, array.dtype.name, (-1, *shape(name))) for name, array in expected.items())


def _save_row(row: Row, path: Path) -> None:
    """As `numpy.savez_compressed`, but quicker, and for outputs of any name."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in row.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            data = io.BytesIO()
            np.save(data, array)
            archive.writestr(member, data.getbuffer(), zipfile.ZIP_DEFLATED, compresslevel=1)
