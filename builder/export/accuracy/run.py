"""Runs the validation pictures through the image's own preprocessing, loading and postprocessing."""

from pathlib import Path
from typing import Any

from torchcrate.builder.errors import InputError
from torchcrate.builder.export.accuracy import files
from torchcrate.builder.export.accuracy.base import Metric
from torchcrate.preprocessing.decode import range_warning
from torchcrate.preprocessing.errors import PictureError
from torchcrate.serving import runtimes
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.predictor import Predictor


def measure(path: Path, metric: Metric) -> dict[str, Any]:
    """The result, and the first picture that deserves a warning. Runs in a worker, one batch at a time."""
    folder = ModelFolder.open(path)
    info, predictor = folder.info, Predictor(folder.info)
    model = runtimes.load(folder, "auto")
    warning = None
    for start in range(0, len(metric.pictures), info.batch_size):
        batch = []
        for at, file in enumerate(metric.pictures[start : start + info.batch_size], start):
            try:
                batch.append(predictor.preprocess(data := file.read_bytes()))
                may_warn = not warning and not data.startswith(files.JPEG)  # which has only 8 bits
                if may_warn and (words := range_warning(data, info.recipe.white_level)):
                    warning = at, words
            except PictureError as error:
                raise InputError(f"VALIDATE: {file}: {error}", "Replace or remove that file.") from error
        for at, answer in enumerate(predictor.predict(model, batch, metric.options()), start):
            metric.add(at, answer)
    return {"result": metric.result(), "warning": warning}
