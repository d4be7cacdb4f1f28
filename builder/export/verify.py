"""Reloads a saved file as the server would, and compares it with the eager model."""

from dataclasses import dataclass

import torch

from torchcrate.builder.errors import StepError
from torchcrate.builder.export import formats
from torchcrate.builder.export.job import tensors_of
from torchcrate.builder.export.reference_outputs import Probe, Probes
from torchcrate.builder.sources import state_dict
from torchcrate.serving import runtimes, tasks
from torchcrate.serving.errors import ServingError, last_line
from torchcrate.serving.folder import ModelFolder, ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.runtimes.base import Model

_DIFFERENCES_SHOWN = 5


@dataclass(frozen=True)
class Verified:
    device: str
    device_name: str
    error: float
    tolerance: float
    tensors: int
    sample_row: Row
    model: Model


def verify(folder: ModelFolder, eager: torch.nn.Module, probes: Probes) -> Verified:
    """`eager` is in the file's precision; `probes` hold its outputs in fp32."""
    try:
        model = runtimes.load(folder, "auto")
    except ServingError as failure:
        raise StepError(
            f"The saved file does not load again: {last_line(failure.__cause__ or failure)}."
        ) from failure
    tensors = compare_tensors(folder, model, eager)
    error, row = compare_outputs(folder.info, model, probes)
    tolerance = folder.info.tolerances[model.device]
    return Verified(model.device, model.device_name, error, tolerance, tensors, row, model)


def compare_tensors(folder: ModelFolder, model: Model, eager: torch.nn.Module) -> int:
    """Every parameter and buffer must be identical. Returns how many there are."""
    chosen = formats.named(folder.info.format)
    saved = {key: value.cpu() for key, value in chosen.tensors(folder.model_file, model).items()}
    original = tensors_of(eager)
    if not chosen.keeps_unused_tensors:
        original = {key: value for key, value in original.items() if key in saved}
    # A format may store constants of its own beside the model's tensors.
    if differences := state_dict.differences(original, {key: saved[key] for key in original if key in saved}):
        shown = "".join(f"\n  {difference}" for difference in differences[:_DIFFERENCES_SHOWN])
        raise StepError(f"{len(differences)} of the saved tensors differ from the model's:{shown}")
    return len(original)


def compare_outputs(info: ModelInfo, model: Model, probes: Probes) -> tuple[float, Row]:
    """The largest error, and the file's output for the sample."""
    tolerance = info.tolerances[model.device]
    remedy = "Check that forward is not random and keeps no state."
    if info.precision != "fp32":
        remedy = "Use PRECISION=fp32" + (
            ", or bf16, which has its range." if info.precision == "fp16" else "."
        )

    def run(probe: Probe) -> tuple[float, list[Row]]:
        where = f"{probe.title} at a batch size of {len(probe.batch)}"
        try:
            rows = model.run(probe.batch)
        except Exception as error:
            raise StepError(f"The saved file fails on {where}: {last_line(error)}.", remedy) from error
        pairs = zip(rows, probe.expected, strict=True)
        gap = max(tasks.named(info.task).compare(row, expected, tolerance) for row, expected in pairs)
        if not gap.error <= tolerance:
            raise StepError(
                f"The saved file differs from the eager model on {where}: {gap} "
                f"(the tolerance for {info.precision} on {model.device} is {tolerance:g}).",
                remedy,
            )
        return gap.error, rows

    with model.exact():
        errors, outputs = zip(*map(run, (probes.sample, *probes.seeded)), strict=True)
    # A loose tolerance must not let through a file that gives one answer for every picture.
    if max(errors) > probes.spread / 2:
        raise StepError(
            f"The model's outputs depend too little on its input for {info.precision}: pictures differ by "
            f"{probes.spread:.1e}, and the file is off by {max(errors):.1e}.",
            remedy,
        )
    return max(errors), outputs[0][0]
