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
from torchcrate.builder.export import formats, reference_outputs
from torchcrate.builder.export.formats.base import Written
from torchcrate.builder.export.job import Job
from torchcrate.builder.export.tolerances import tolerances_for
from torchcrate.builder.export.verify import Verified, verify
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import loading
from torchcrate.builder.sources.loaded import Loaded
from torchcrate.builder.sources.naming import model_name
from torchcrate.preprocessing.errors import PictureError
from torchcrate.serving import runtimes, tasks
from torchcrate.serving.checks import stored_answer
from torchcrate.serving.folder import INFO_FILE, ModelFolder, ModelInfo, TensorSpec
from torchcrate.serving.outputs import Row
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.runtimes.pytorch import Torch
from torchcrate.serving.runtimes.pytorch.private_api import fusers_restored
from torchcrate.serving.runtimes.pytorch.torchscript import quietly

_ANSWER_FILE = "answer.json"


def from_settings(
    settings: ModelSettings, revisions: Mapping[str, str], name: str, sample: bytes, suffix: str, path: Path
) -> dict[str, Any]:
    """Fill the folder `path`, and return the report."""
    with progress.step(f"Loading {name}"):
        loaded = loading.load(settings, revisions)
    return write_folder(loaded, settings, name, sample, suffix, path)


def from_module(
    module: torch.nn.Module, settings: ModelSettings, sample: bytes, suffix: str, path: Path
) -> dict[str, Any]:
    named = (
        settings
        if settings.name or settings.model
        else settings.model_copy(update={"name": type(module).__name__.lower()})
    )
    with torch.random.fork_rng(devices=[]), fusers_restored():
        return write_folder(
            loading.from_module(module, named), named, model_name(named), sample, suffix, path
        )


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
    info = _draft_info(loaded, settings, name, suffix)
    try:
        prepared = Predictor(info).preprocess(sample, exact=True)
    except PictureError as error:
        raise InputError(f"SAMPLE_IMAGE cannot be prepared: {error}", "Give another picture.") from error
    path.mkdir()
    with torch.no_grad(), quietly():
        with progress.step("Running the eager model"):
            device = runtimes.choose_device(Torch(), "auto", settings.device)
            probed = reference_outputs.record(loaded, prepared.array, settings.batch_size, device)
            probabilities = reference_outputs.gives_probabilities(loaded, probed)
        expected = probed.sample.expected[0]
        job = Job(loaded, settings, torch.from_numpy(probed.pictures[:2].copy()), tuple(expected))
        if settings.precision != "fp32":
            loaded.module.to(job.dtype)
        cache.require_space(path, job.weight_bytes, "the model file")
        draft = replace(info, outputs=_signature(probed, loaded), probabilities=probabilities)
        folder, written, verified, refusals = _first_that_verifies(job, ModelFolder(path, draft), probed)
    folder.sample_file.write_bytes(sample)
    _save_row(expected, folder.expected_file)
    stored = stored_answer.text_of(folder.info, expected, prepared)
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
        "prediction": Predictor(folder.info).postprocess(verified.sample_row, prepared),
    }


def _draft_info(loaded: Loaded, settings: ModelSettings, name: str, suffix: str) -> ModelInfo:
    """What is known before the model has run."""
    size, chosen = loaded.recipe.size, formats.named(settings.format)
    is_usual = settings.runtime == runtimes.names_for(settings.format)[0]
    return ModelInfo(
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
        outputs=(),
        weights=loaded.weights,
        tolerances={},
        versions={},
        requires=(),
        sample=f"sample{suffix}",
        expected="expected.npz",
        answer=_ANSWER_FILE,
        runtime=None if is_usual else settings.runtime,
    )


def _first_that_verifies(
    job: Job, draft: ModelFolder, probed: reference_outputs.Probes
) -> tuple[ModelFolder, Written, Verified, dict[str, TorchcrateError]]:
    chosen = formats.named(job.settings.format)
    refusals: dict[str, TorchcrateError] = {}
    for method in chosen.methods(job):
        try:
            with progress.step(f"Writing {draft.info.file} ({method})"):
                written = chosen.write(job, method, draft.model_file)
            requires = (
                *runtimes.for_format(draft.info.format, draft.info.runtime).packages,
                *written.requires,
            )
            info = replace(
                draft.info,
                method=method,
                tolerances=tolerances_for(job.settings.precision, fixed_tf32=written.fixed_tf32),
                versions=_versions({"torch", "numpy", "pillow", *chosen.packages, *requires}),
                requires=requires,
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


def _signature(probed: reference_outputs.Probes, loaded: Loaded) -> tuple[TensorSpec, ...]:
    expected = probed.sample.expected[0]
    rows = [row for probe in probed.seeded for row in probe.expected]

    def shape(name: str) -> tuple[int, ...]:
        own = expected[name].shape
        if name in tasks.named(loaded.task).varying_outputs(expected):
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
