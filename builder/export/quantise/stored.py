"""What an int8 folder stores for its self-check.

On another CPU, a last bit of an fp32 layer tips some roundings, and those tip more. So the tolerance is too
wide to show slight damage to the file, and the folder holds the file's hash as well.
"""

import shutil
import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from torchcrate.builder import cache
from torchcrate.builder.errors import StepError
from torchcrate.builder.export.stored_row import save_row
from torchcrate.serving import tasks
from torchcrate.serving.checks import selfcheck, stored_answer
from torchcrate.serving.folder import INFO_FILE, ModelFolder
from torchcrate.serving.outputs import Row
from torchcrate.serving.runtimes.base import Model

_NUDGES = 16
_NUDGE = 0.004  # of the input's contrast: about one step of an 8-bit value
_MARGIN = 2
_LEAST_TOLERANCE = 0.02


def complete(draft: ModelFolder, fp32: ModelFolder, model: Model, others: Sequence[Row]) -> ModelFolder:
    """`draft` holds the file of `model` alone. `others` are the outputs for other pictures."""
    task = tasks.named(draft.info.task)
    sample, _ = selfcheck.read_proof(fp32)
    expected = model.run(sample.array[None])[0]
    # Faint noise tips roundings as another CPU does, and more of them.
    noise, size = np.random.default_rng(0), _NUDGE * np.ptp(sample.array)
    nudged = (sample.array + noise.uniform(-size, size, sample.array.shape) for _ in range(_NUDGES))
    moved = max(
        task.compare(model.run(each[None].astype(np.float32))[0], expected, 0).error for each in nudged
    )
    tolerance = float(f"{max(_MARGIN * moved, _LEAST_TOLERANCE):.2g}")
    spread = statistics.median(task.compare(row, expected, 0).error for row in others)
    if not tolerance < spread:
        raise StepError(
            f"The self-check could not tell the sample from other pictures in int8: it needs a tolerance of "
            f"{tolerance:.1e} for other CPUs' rounding, and pictures differ by {spread:.1e}.",
            "Set SAMPLE_IMAGE to a picture of a less common class that the model is sure of, or use "
            "PRECISION=fp32.",
        )
    info = replace(
        draft.info,
        tolerances=dict.fromkeys(draft.info.tolerances, tolerance),
        file_sha256=cache.file_sha256(draft.model_file),
    )
    folder = ModelFolder(draft.path, info)
    for file in fp32.companions:
        shutil.copyfile(file, folder.path / file.name)
    (folder.path / INFO_FILE).write_text(info.to_json(), encoding="utf-8")
    save_row(expected, folder.expected_file)
    assert folder.answer_file
    folder.answer_file.write_text(
        stored_answer.text_of(info, expected, sample, folder.path), encoding="utf-8"
    )
    return folder
