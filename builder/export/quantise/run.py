"""The worker's side: search, gate, and write the int8 model folder. It needs no torch."""

import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchcrate.builder import cache, progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.export.quantise import PRECISION, pictures, search, stored
from torchcrate.builder.export.quantise.qdq import Layer, Quantiser
from torchcrate.serving import cpus, runtimes
from torchcrate.serving.checks import selfcheck
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.outputs import Batch
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.runtimes.base import Model

_PROBES = 8  # pictures on which a layer's harm is measured
# The part of the allowed changes that the search may use. It stops at its first lucky result, and on the
# pictures that set the ranges, so the held-out ones do worse.
_ALLOWANCE = 0.25
_TIMED_RUNS = 5
_FILE, _LAYERS = "int8.onnx", "layers.json"


def write_folder(
    fp32: ModelFolder, files: Sequence[Path], minimum: float, path: Path, software: str
) -> dict[str, Any]:
    """Fill the folder `path`, and return what changes in the report. Raises StepError below `minimum`."""
    # The search is the slow part. It runs on the quantiser's own runtime, so that one search does for every
    # runtime and batch size. Only the gate needs the runtime that will serve.
    usual = ModelFolder(fp32.path, replace(fp32.info, runtime=None))
    predictor = Predictor.of(fp32)
    with progress.step(f"Running the fp32 file on {len(files)} pictures"):
        split = pictures.split(predictor, _loaded(usual), files, minimum)
    inputs = pictures.digests(fp32, (picture.file for picture in split.calibration))
    model_key = (cache.file_sha256(fp32.model_file), fp32.info.task, fp32.info.probabilities)
    key = cache.key_of(_FILE, model_key, inputs, len(split.search), minimum, software)
    searched = cache.entry("models", key, lambda entry: _search(usual, split, minimum, entry))
    layers, left_out = json.loads((searched / _LAYERS).read_bytes())
    path.mkdir()
    draft = ModelFolder(path, replace(fp32.info, precision=PRECISION))
    shutil.copyfile(searched / _FILE, draft.model_file)
    model = _loaded(draft)
    with progress.step(f"Checking the int8 file on {len(split.held_out)} held-out pictures"):
        count, total = pictures.agreeing(predictor, model, split.held_out), len(split.held_out)
    if count / total < minimum:
        raise StepError(
            f"int8 changes the model's answers: {count} of {total} confident held-out pictures "
            f"({count / total:.1%}) keep their best class, below MIN_AGREEMENT={minimum:g}. The search left "
            f"{len(left_out)} of {layers} layers in fp32. Nothing was tagged or pushed.",
            "Use PRECISION=fp32, or give CALIBRATE more pictures. Lower MIN_AGREEMENT only if you accept "
            "that loss.",
        )
    folder = stored.complete(draft, fp32, model, [picture.row for picture in split.held_out])
    verdict = selfcheck.check(_loaded(folder), folder)
    if not verdict.passed:
        raise StepError(f"The int8 file fails its self-check. {verdict.reason}", "Use PRECISION=fp32.")
    batch = np.repeat(selfcheck.read_proof(fp32)[0].array[None], fp32.info.batch_size, axis=0)
    found = {
        "runtime": runtimes.for_format(folder.info.format, folder.info.runtime).title,
        "agreement": count / total,
        "minimum": minimum,
        "agreeing": count,
        "held_out": total,
        "calibrated_on": len(split.calibration),
        "copies": split.copies,
        "layers": layers,
        "left_in_fp32": left_out,
        "images_per_second": _rates({"fp32": _loaded(fp32), PRECISION: model}, batch),
    }
    return {PRECISION: found, "prediction": verdict.prediction}


def _search(fp32: ModelFolder, split: pictures.Split, minimum: float, path: Path) -> None:
    """Write the int8 file, with the number of its layers and the names of those that are left in fp32."""
    predictor = Predictor.of(fp32)
    draft = ModelFolder(path, replace(fp32.info, precision=PRECISION, file=_FILE))
    quantiser = _calibrated(fp32, predictor, split.calibration, path)

    def with_int8(layers: Sequence[Layer]) -> Model:
        quantiser.write(layers, draft.model_file)
        return _loaded(draft)

    probes = [(pictures.prepare(predictor, each.file).array, each.row) for each in split.search[:_PROBES]]

    def harm(layers: Sequence[Layer]) -> float:
        model = with_int8(layers)
        return sum(predictor.task.compare(model.run(array[None])[0], row, 0).error for array, row in probes)

    def agreement(layers: Sequence[Layer]) -> float:
        count, total = pictures.agreeing(predictor, with_int8(layers), split.search), len(split.search)
        progress.note(
            "With %d of %d layers in int8, %d of %d calibration pictures keep their class.",
            *(len(layers), len(quantiser.layers), count, total),
        )
        return count / total

    with progress.step("Searching for the layers to leave in fp32"):
        left_out = search.layers_to_leave(quantiser.layers, harm, agreement, 1 - _ALLOWANCE * (1 - minimum))
    quantiser.write([layer for layer in quantiser.layers if layer not in left_out], draft.model_file)
    (path / _LAYERS).write_text(json.dumps([len(quantiser.layers), [layer.name for layer in left_out]]))


def _loaded(folder: ModelFolder) -> Model:
    return runtimes.load(folder, "cpu", cpus.available())


def _calibrated(
    fp32: ModelFolder, predictor: Predictor, chosen: Sequence[pictures.Picture], path: Path
) -> Quantiser:
    size = fp32.info.batch_size if fp32.info.fixed_batch else 1
    batches = (
        np.stack(
            [pictures.prepare(predictor, chosen[(at + n) % len(chosen)].file).array for n in range(size)]
        )
        for at in range(0, len(chosen), size)
    )
    with (
        progress.step(f"Calibrating on {len(chosen)} pictures"),
        tempfile.TemporaryDirectory(dir=path) as scratch,
    ):
        return Quantiser(fp32.model_file, batches, Path(scratch))


def _rates(models: dict[str, Model], batch: Batch) -> dict[str, float]:
    """They take turns, so that other work on the machine slows them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(_TIMED_RUNS):
        for name, model in models.items():
            start = time.perf_counter()
            model.run(batch)
            seconds[name].append(time.perf_counter() - start)
    return {name: len(batch) / statistics.median(times) for name, times in seconds.items()}
