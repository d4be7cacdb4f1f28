"""Writes and verifies a model folder. This is the worker's side of an export."""

import io
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchcrate.builder import cache, progress
from torchcrate.builder.errors import InputError
from torchcrate.builder.export import attempts, formats, library_answers, proof, reference_outputs
from torchcrate.builder.export.job import Job
from torchcrate.builder.export.stored_row import save_row
from torchcrate.builder.export.types import Sample
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import loading
from torchcrate.builder.sources.loaded import Loaded
from torchcrate.builder.sources.naming import model_name
from torchcrate.preprocessing.decode import range_warning
from torchcrate.preprocessing.errors import PictureError
from torchcrate.serving import runtimes, tasks
from torchcrate.serving.checks import stored_answer
from torchcrate.serving.folder import INFO_FILE, ModelFolder, ModelInfo, TensorSpec
from torchcrate.serving.hooks import wrong_shape
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.runtimes.pytorch import Torch
from torchcrate.serving.runtimes.pytorch.private_api import fusers_restored
from torchcrate.serving.runtimes.pytorch.torchscript import quietly
from torchcrate.serving.tasks.summary import for_report

_ANSWER_FILE = "answer.json"


def from_settings(
    settings: ModelSettings, revisions: Mapping[str, str], name: str, sample: Sample, path: Path
) -> dict[str, Any]:
    """Fill the folder `path`, and return the report."""
    with progress.step(f"Loading {name}"):
        loaded = loading.load(settings, revisions)
    return write_folder(loaded, settings, name, sample, path)


def from_module(
    module: torch.nn.Module, settings: ModelSettings, sample: Sample, path: Path
) -> dict[str, Any]:
    named = (
        settings
        if settings.name or settings.model
        else settings.model_copy(update={"name": type(module).__name__.lower()})
    )
    with torch.random.fork_rng(devices=[]), fusers_restored():
        loaded = loading.from_module(module, named)
        return write_folder(loaded, named, model_name(named), sample, path)


def write_folder(
    loaded: Loaded, settings: ModelSettings, name: str, sample: Sample, path: Path
) -> dict[str, Any]:
    """Converts `loaded.module` to the precision in place. Returns the report."""
    if loaded.takes_list and settings.precision != "fp32":
        raise InputError(
            f"PRECISION={settings.precision} does not suit torchvision's detectors: their boxes would lose "
            "pixels, and without a GPU their non-maximum suppression cannot run in it to be checked.",
            "Use PRECISION=fp32.",
        )
    info = _draft_info(loaded, settings, name, sample.suffix)
    try:
        prepared = Predictor(info).preprocess(sample.picture, exact=True)
    except PictureError as error:
        raise InputError(f"SAMPLE_IMAGE cannot be prepared: {error}", "Give another picture.") from error
    if sample.array:
        prepared = replace(prepared, array=np.load(io.BytesIO(sample.array)))
        if (shape := prepared.array.shape) != info.recipe.shape:
            raise InputError(f"{sample.origin}: preprocess {wrong_shape(shape, info.recipe.shape)}.")
    path.mkdir()
    with torch.no_grad(), quietly():
        with progress.step("Running the eager model"):
            device = runtimes.choose_device(Torch(), "auto", settings.device)
            probed = reference_outputs.record(loaded, prepared.array, settings.batch_size, device)
            probabilities = reference_outputs.gives_probabilities(loaded, probed)
        answers = library_answers.record(loaded, info, sample.picture)
        expected = probed.sample.expected[0]
        job = Job(loaded, settings, torch.from_numpy(probed.pictures[:2].copy()), tuple(expected))
        if settings.precision != "fp32":
            loaded.module.to(job.dtype)
        cache.require_space(path, job.weight_bytes, "the model file")
        draft = replace(info, outputs=_signature(probed, loaded), probabilities=probabilities)
        saved = attempts.save(job, ModelFolder(path, draft), probed)
        verified = saved.verified
        proved = proof.prove(saved.folder.info, verified.model, loaded.origins, answers)
    folder = ModelFolder(
        path, replace(saved.folder.info, provenance=proved.provenance, library=proved.library)
    )
    folder.sample_file.write_bytes(sample.picture)
    save_row(expected, folder.expected_file)
    stored = stored_answer.text_of(folder.info, expected, prepared)
    (path / _ANSWER_FILE).write_text(stored, encoding="utf-8")
    (path / INFO_FILE).write_text(folder.info.to_json(), encoding="utf-8")
    scores = ["The model's scores stay between 0 and 1, so they are taken as probabilities."] * probabilities
    warning = range_warning(sample.picture, loaded.recipe.white_level)
    dim = [f"SAMPLE_IMAGE: {warning}"] if warning else []
    return {
        "device": verified.device,
        "device_name": verified.device_name,
        "error": verified.error,
        "tolerance": verified.tolerance,
        "tensors": verified.tensors,
        "batch_sizes": sorted({len(probe.batch) for probe in probed.seeded}),
        "portable": saved.written.portable,
        "methods_failed": saved.methods_failed,
        "provenance": proved.provenance,
        "library": proved.report,
        "notes": [*loaded.notes, *dim, *scores, *saved.notes, *proved.notes],
        "prediction": for_report(Predictor(folder.info).postprocess(verified.sample_row, prepared)),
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
        input=TensorSpec("input", "float32", (-1, *loaded.recipe.shape)),
        outputs=(),
        weights=loaded.weights,
        tolerances={},
        versions={},
        requires=loaded.recipe.requires,
        sample=f"sample{suffix}",
        expected="expected.npz",
        answer=_ANSWER_FILE,
        runtime=None if is_usual else settings.runtime,
    )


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
