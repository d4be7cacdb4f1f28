"""Replays the stored sample through a loaded model, and compares with what the original model gave."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchcrate.preprocessing.errors import PictureError
from torchcrate.preprocessing.pipeline import Prepared
from torchcrate.serving.checks import stored_answer
from torchcrate.serving.comparison import Gap
from torchcrate.serving.errors import FolderError, HookError, last_line
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.outputs import Row
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.runtimes.base import Model
from torchcrate.serving.tasks.summary import for_report


@dataclass(frozen=True)
class Verdict:
    """Valid as JSON. `error` is None where outputs could not be compared; `reason` says why it failed."""

    passed: bool
    error: float | None
    tolerance: float
    runs: int
    reason: str | None = None
    prediction: dict[str, Any] | None = None


def read_proof(folder: ModelFolder) -> tuple[Prepared, Row]:
    """The preprocessed sample and the output that it should give."""
    predictor, remedy = Predictor.of(folder), "Export the model again."
    try:
        sample = predictor.preprocess(folder.sample_file.read_bytes(), exact=True)
    except (OSError, PictureError) as error:
        raise FolderError(
            f"Cannot read the sample {folder.sample_file}: {last_line(error)}. {remedy}"
        ) from error
    try:
        with folder.expected_file.open("rb") as file, np.load(file) as stored:
            expected = {name: stored[name] for name in stored.files}
    except Exception as error:
        raise FolderError(f"Cannot read {folder.expected_file}: {last_line(error)}. {remedy}") from error
    if predictor.task.is_empty(expected):
        raise FolderError(
            f"{folder.expected_file} holds no detection or other finding, so it proves nothing. {remedy}"
        )
    return sample, expected


def check(
    model: Model, folder: ModelFolder, *, runs: int = 3, batch_sizes: Iterable[int] | None = None
) -> Verdict:
    """Run the sample `runs` times at each batch size (by default the folder's) and compare every row.
    Then compare the final answer.

    TorchScript optimises after its first runs, so a single run would check code that never serves.
    """
    info, predictor = folder.info, Predictor.of(folder)
    tolerance = info.tolerances[model.device]
    sizes = list(batch_sizes or [info.batch_size])
    if runs < 1 or min(sizes) < 1:
        raise ValueError("A check needs at least one run of one picture.")
    done, worst = 0, 0.0
    try:
        _require_same_file(folder)
        sample, expected = read_proof(folder)
    except (FolderError, HookError) as error:
        return Verdict(False, None, tolerance, done, str(error))
    with model.exact():
        for size in sizes:
            batch = np.repeat(sample.array[None], size, axis=0)
            for _ in range(runs):
                done += 1
                where = f"run {done}, at a batch of {size} on {model.device_name}"
                try:
                    rows = model.run(batch)
                except Exception as error:
                    reason = f"The model failed in {where}: {last_line(error)}."
                    return Verdict(False, None, tolerance, done, reason)
                gap = max(predictor.task.compare(row, expected, tolerance) for row in rows)
                if not gap.error <= tolerance:
                    return _failed(gap, where, tolerance, done)
                worst = max(worst, gap.error)
    try:
        stored_answer.require_same(folder, expected, sample)
        prediction = for_report(predictor.as_object(predictor.postprocess(rows[0], sample)))
    except (FolderError, HookError) as error:
        return Verdict(False, worst, tolerance, done, str(error))
    return Verdict(True, worst, tolerance, done, prediction=prediction)


def _require_same_file(folder: ModelFolder) -> None:
    if folder.info.file_sha256:
        with folder.model_file.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != folder.info.file_sha256:
                raise FolderError(
                    f"{folder.model_file} is damaged, or is not the file that was checked: its SHA-256 "
                    "differs. Export the model again."
                )


def _failed(gap: Gap, where: str, tolerance: float, runs: int) -> Verdict:
    reason = f"The sample's output differs from the stored one in {where}: {gap}"
    if math.isinf(gap.error):
        return Verdict(False, None, tolerance, runs, f"{reason}.")
    return Verdict(False, gap.error, tolerance, runs, f"{reason}, and the tolerance is {tolerance:g}.")
