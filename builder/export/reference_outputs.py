"""The inputs that an exported file is tried on, with what the eager model gives for them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from torchcrate.builder import progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.export import drift
from torchcrate.builder.export.tolerances import TOLERANCES
from torchcrate.builder.source_lines import crash_report, explain
from torchcrate.builder.sources.loaded import Loaded
from torchcrate.builder.sources.snapshot import Snapshot, undone
from torchcrate.serving import tasks
from torchcrate.serving.comparison import not_finite
from torchcrate.serving.errors import ServingError, last_line
from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.runtimes.pytorch.model import TorchModel
from torchcrate.serving.tasks.base import scores_name

_GLARE = 30


@dataclass(frozen=True)
class Probe:
    title: str
    batch: Batch
    expected: list[Row]


@dataclass(frozen=True)
class Probes:
    """`spread` is how far the eager outputs for different pictures lie apart."""

    sample: Probe
    seeded: tuple[Probe, ...]
    pictures: Batch
    spread: float


def seeded_pictures(sample: Batch, count: int) -> Batch:
    """Altered samples, in which a detector still finds something, in turn with coloured noise."""
    random = np.random.default_rng(0)
    pictures = random.standard_normal((count, *sample.shape), dtype=np.float32)
    scale = float(sample.std()) or 1.0
    for index, picture in enumerate(pictures):
        if index % 2:
            picture += random.standard_normal((len(sample), 1, 1), dtype=np.float32)
            picture *= scale
            picture += sample.mean()
        else:
            picture *= scale / 20
            picture += np.roll(sample[:, :, ::-1], index, axis=2)
    return pictures


def record(loaded: Loaded, sample: Batch, batch_size: int, device: str) -> Probes:
    """Run the fp32 eager model, and refuse one that keeps state or whose outputs could prove nothing."""
    pictures = seeded_pictures(sample, max(batch_size, 2))
    batches = (pictures, pictures[:1])
    drift.refuse_script_objects(loaded.module)
    untouched = Snapshot(loaded.module)
    with _one_thread():  # sums are ordered by thread, and this output is stored
        expected = _run(loaded, sample[None], "cpu")[0]
    _require_evidence(expected, loaded)
    is_written_to = drift.is_written_to(untouched)  # now too, as further runs may change it back
    many, single = _run_all(loaded, batches, device)
    if is_written_to or drift.is_written_to(untouched):
        with _one_thread():
            run = partial(_run, loaded, device="cpu")
            drift.refuse_memory(loaded, untouched, run, sample[None], pictures[1:2])
    for row in (*many, *single):
        if name := not_finite(row):
            raise StepError(
                f"The model's own output {name!r} holds NaN or infinity for a seeded picture.",
                "Check its weights, and that it takes any picture.",
            )
    task, tolerance = tasks.named(loaded.task), TOLERANCES["fp32"][device]
    spread = max(task.compare(row, expected, tolerance).error for row in many)
    if spread <= tolerance:
        raise StepError(
            "The model's outputs do not depend on its input, so matching them would prove nothing.",
            "Check that its weights are loaded and that forward uses the picture.",
        )
    if batch_size > 1 and (gap := task.compare(single[0], many[0], tolerance)).error > 10 * tolerance:
        raise StepError(
            f"The model's answer for a picture is random, or changes with the others in its batch: {gap}.",
            "Look for dropout or batch statistics that stay on in eval mode, or use BATCH_SIZE=1.",
        )
    return Probes(
        Probe("the sample", np.repeat(sample[None], batch_size, axis=0), [expected] * batch_size),
        (Probe("seeded pictures", batches[0], many), Probe("a seeded picture", batches[1], single)),
        pictures,
        spread,
    )


def gives_probabilities(loaded: Loaded, probed: Probes) -> bool:
    """Whether the class scores lie between 0 and 1 for every picture, as after a softmax or a sigmoid."""
    if not tasks.named(loaded.task).has_scores:
        return False
    name = scores_name(list(probed.sample.expected[0]))

    def strays(rows: list[Row]) -> bool:
        return any(((row[name] < 0) | (row[name] > 1)).any() for row in rows if name in row)

    if any(strays(probe.expected) for probe in (probed.sample, *probed.seeded)):
        return False
    # A few logits can lie there by chance, but hardly for inputs far out of range too.
    with suppress(StepError), undone(loaded.module):
        for factor in (_GLARE, -_GLARE):
            if strays(_run(loaded, probed.pictures[:1] * np.float32(factor), "cpu")):
                return False
    return True


def _require_evidence(expected: Row, loaded: Loaded) -> None:
    if not expected:
        raise StepError("The model returns no tensor.", "Make forward return its outputs.")
    if name := not_finite(expected):
        raise StepError(
            f"The model's own output {name!r} holds NaN or infinity for the sample.",
            "Check its weights, and MEAN and STD.",
        )
    if tasks.named(loaded.task).is_empty(expected):
        raise StepError(
            "The detector finds nothing in the sample, and an empty list would prove nothing.",
            "Set SAMPLE_IMAGE to a picture in which it finds something.",
        )


def _run_all(loaded: Loaded, batches: tuple[Batch, ...], device: str) -> list[list[Row]]:
    if device != "cpu":
        try:
            model = _eager(loaded, copy.deepcopy(loaded.module).to(device), device)
            with model.exact():
                return [model.run(batch) for batch in batches]
        except Exception as error:  # such as a tensor attribute, which a saved file moves and `to` does not
            progress.note("The eager model runs on the CPU, as it fails on the GPU: %s.", last_line(error))
    return [_run(loaded, batch, "cpu") for batch in batches]


def _eager(loaded: Loaded, module: Any, device: str) -> TorchModel:
    def call(images: Any) -> Any:
        # Out of inference mode: a tensor that the model caches now must be usable when it is converted.
        with torch.inference_mode(False), torch.no_grad():
            batch = images.clone()
            return module(list(batch) if loaded.takes_list else batch, **loaded.forward_args)

    return TorchModel(call, device, tasks.named(loaded.task))


def _run(loaded: Loaded, batch: Batch, device: str) -> list[Row]:
    try:
        # An output may be a tensor that the model keeps, and writes to again.
        return copy.deepcopy(_eager(loaded, loaded.module, device).run(batch))
    except ServingError as error:
        raise StepError(str(error)) from error
    except Exception as error:
        if (report := crash_report(error)) and report.problem.startswith("Out of memory"):
            raise report from error
        raise StepError(
            f"The model's code fails on an input of shape {list(batch.shape)}: {explain(error)}",
            "Check IMAGE_SIZE and FORWARD_ARGS, and that forward takes an NCHW batch of any size.",
        ) from error


@contextmanager
def _one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
