"""Finds a way to write the model that verifies: a method, if need be a fixed batch size or another format."""

import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import torchcrate
from torchcrate.builder import installed, progress
from torchcrate.builder.errors import InputError, StepError, TorchcrateError
from torchcrate.builder.export import formats
from torchcrate.builder.export.formats.base import Written
from torchcrate.builder.export.job import BatchSizeError, Job
from torchcrate.builder.export.reference_outputs import Probes
from torchcrate.builder.export.tolerances import tolerances_for
from torchcrate.builder.export.verify import Verified, verify
from torchcrate.serving import runtimes
from torchcrate.serving.folder import ModelFolder


@dataclass(frozen=True)
class Saved:
    folder: ModelFolder
    written: Written
    verified: Verified
    methods_failed: dict[str, str]
    notes: tuple[str, ...] = ()


def save(job: Job, draft: ModelFolder, probes: Probes) -> Saved:
    """Write the model file into `draft`. Another format is taken, or advised, only once it has verified."""
    asked = job.settings.format
    try:
        return _in_format(job, draft, probes)
    except TorchcrateError as refusal:
        for other in _in_other_formats(job):
            try:
                saved = _in_format(other, draft, probes)
            except TorchcrateError as error:
                progress.log.debug("FORMAT=%s fails too: %s", other.settings.format, error)
                continue
            working = f"FORMAT={other.settings.format}"
            if "format" in job.settings.model_fields_set:
                advice = f"Use {working}, which verifies for this model. {refusal.remedy}"
                raise type(refusal)(refusal.problem, advice.strip()) from refusal
            note = f"Used {working}, as {asked} cannot hold this model. {refusal.problem}"
            return replace(saved, notes=(note, *saved.notes))
        raise


def _in_other_formats(job: Job) -> Iterator[Job]:
    """Those that are installed, and go with the device, precision, runtime and method.

    A runtime's GPU build suits fewer GPUs and cannot be tried here, so it is used only when asked for.
    """
    for name in formats.FORMATS:
        if name != job.settings.format:
            with suppress(InputError):
                formats.check(settings := job.settings.model_copy(update={"format": name}))
                if settings.device in runtimes.for_format(name, settings.runtime).devices:
                    yield replace(job, settings=settings)


def _in_format(job: Job, draft: ModelFolder, probes: Probes) -> Saved:
    refusals: dict[str, TorchcrateError] = {}
    for method in formats.named(job.settings.format).methods(job):
        try:
            saved = _by_method(job, method, draft, probes)
        except TorchcrateError as refusal:
            refusals[method] = refusal
            continue
        failed = {name: refusal.problem for name, refusal in refusals.items()}
        notes = [
            f"Used METHOD={method}, as {name} does not suit this model; report.json says why."
            for name in failed
        ]
        return replace(saved, methods_failed=failed, notes=(*notes, *saved.notes))
    *earlier, last = refusals.values()
    if all(refusal.problem == last.problem for refusal in earlier):
        raise last
    reasons = (
        f"\nMETHOD={method}:\n{textwrap.indent(why.problem, '  ')}" for method, why in refusals.items()
    )
    raise StepError(f"No method gives a file that verifies.{''.join(reasons)}", last.remedy)


def _by_method(job: Job, method: str, draft: ModelFolder, probes: Probes) -> Saved:
    try:
        return _write_and_verify(job, method, draft, probes)
    except BatchSizeError as error:
        size = job.settings.batch_size
        fixed = replace(job, example=torch.from_numpy(probes.pictures[:size].copy()), fixed_batch=True)
        saved = _write_and_verify(fixed, method, draft, probes)
        note = f"The file takes batches of exactly {size}, so shorter ones are padded. {error.problem}"
        return replace(saved, notes=(note, *saved.notes))


def _write_and_verify(job: Job, method: str, draft: ModelFolder, probes: Probes) -> Saved:
    name = job.settings.format
    chosen = formats.named(name)
    info = replace(
        draft.info,
        file=str(Path(draft.info.file).with_suffix(chosen.suffix)),
        format=name,
        method=method,
        fixed_batch=job.fixed_batch,
    )
    file = draft.path / info.file
    try:
        with progress.step(f"Writing {info.file} ({method})"):
            written = chosen.write(job, method, file)
        runtime = runtimes.for_format(name, info.runtime)
        build, others = runtime.build_for(info.device), (*written.requires, *info.requires)
        info = replace(
            info,
            tolerances=tolerances_for(job.settings.precision, fixed_tf32=written.fixed_tf32),
            versions=_versions({"torch", "numpy", "pillow", *chosen.packages, *runtime.packages, *others}),
            requires=(*(build or runtime).packages, *others),
        )
        folder = ModelFolder(draft.path, info)
        with progress.step("Comparing the file with the eager model"):
            verified = verify(folder, job.module, probes)
        notes = written.notes
        if build and verified.device == "cpu":
            notes += (
                f"The file was verified on the CPU, with the {runtime.title} that is installed here. "
                "The image holds its CUDA build, and repeats the check on the GPU when it starts.",
            )
        return Saved(folder, written, verified, {}, notes)
    except TorchcrateError:
        file.unlink(missing_ok=True)
        raise


def _versions(packages: set[str]) -> dict[str, str]:
    versions = {name: version for name in sorted(packages) if (version := installed.version_of(name))}
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"torchcrate": torchcrate.__version__, "python": python, **versions}
