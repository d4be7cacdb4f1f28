"""Runs the validation pictures through the image's own preprocessing, loading and postprocessing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.export.accuracy import files
from torchcrate.builder.export.accuracy.base import Metric
from torchcrate.builder.export.accuracy.hooked import Measurement
from torchcrate.preprocessing.decode import range_warning
from torchcrate.preprocessing.errors import PictureError
from torchcrate.serving import runtimes, watchdog
from torchcrate.serving.errors import HookError
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.predictor import Hooked, Predictor


def measure(path: Path, metric: Metric) -> dict[str, Any]:
    """The result, and the first picture that deserves a warning. Runs in a worker, one batch at a time."""
    folder = ModelFolder.open(path)
    info, predictor = folder.info, Predictor.of(folder)
    model = runtimes.load(folder, "auto")
    warning, hooked = None, Measurement(predictor, metric) if info.hooks else None
    for start in range(0, len(metric.pictures), info.batch_size):
        batch = []
        for at, file in enumerate(metric.pictures[start : start + info.batch_size], start):
            with _naming(file):
                batch.append(predictor.preprocess(data := file.read_bytes()))
                may_warn = not warning and not data.startswith(files.JPEG)  # which has only 8 bits
                if may_warn and (words := range_warning(data, info.recipe.white_level)):
                    warning = at, words
        rows = model.run(np.stack([prepared.array for prepared in batch]))
        for at, (row, prepared) in enumerate(zip(rows, batch, strict=True), start):
            with _naming(metric.pictures[at]):
                if hooked and isinstance(prepared, Hooked):
                    hooked.add(at, row, prepared)
                else:
                    metric.add(at, predictor.answer(row, prepared, metric.options()))
    return {"result": (hooked or metric).result(), "warning": warning}


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    watchdog.picture.set(str(file))
    try:
        yield
    except PictureError as error:
        raise InputError(f"VALIDATE: {file}: {error}", "Replace or remove that file.") from error
    except HookError as error:
        raise StepError(f"VALIDATE: {file}: {error}", "Correct the hook, or remove that file.") from error
