"""CALIBRATE's pictures as the model sees them: which of them shape the file, and which are held out."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchcrate.builder.errors import InputError, StepError
from torchcrate.preprocessing.errors import PictureError
from torchcrate.preprocessing.pipeline import Prepared
from torchcrate.serving.errors import HookError, ServingError
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.outputs import Row
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.runtimes.base import Model

CONFIDENT = 0.5
FEWEST_CONFIDENT = 100
_MOST_SEARCHED = 150
_MOST_CALIBRATED = 300
_THUMBNAIL = (16, 16)
_SAME = 0.02  # of a picture's contrast: saving or resizing it again changes its thumbnail by less


@dataclass(frozen=True)
class Picture:
    """With what the fp32 file makes of it. Its input is prepared again for each use, to save memory."""

    file: Path
    row: Row
    best: int
    score: float


@dataclass(frozen=True)
class Split:
    """`search` is the confident part of `calibration`. `held_out` is confident, and in neither."""

    calibration: list[Picture]
    search: list[Picture]
    held_out: list[Picture]
    copies: int


def prepare(predictor: Predictor, file: Path) -> Prepared:
    with _naming(file):
        return predictor.preprocess(file.read_bytes())


def digests(folder: ModelFolder, files: Iterable[Path]) -> list[str]:
    """Of the model's inputs. Runs in a worker."""
    predictor = Predictor.of(folder)
    return [hashlib.sha256(prepare(predictor, file).array.tobytes()).hexdigest() for file in files]


def split(predictor: Predictor, model: Model, files: Sequence[Path], minimum: float) -> Split:
    """`model` is the fp32 one. Raises InputError unless the held-out pictures can show a ruined model."""
    pictures = []
    for file, prepared in _without_copies(predictor, files):
        row = model.run(prepared.array[None])[0]
        with _naming(file):
            pictures.append(Picture(file, row, *predictor.task.best_class(predictor.answer(row, prepared))))
    confident = [picture for picture in pictures if picture.score > CONFIDENT]
    copies = len(files) - len(pictures)
    if len(confident) < FEWEST_CONFIDENT:
        raise InputError(
            f"CALIBRATE has too few confident pictures: fp32 scores {len(confident)} of its {len(pictures)} "
            f"different pictures above {CONFIDENT}, and {FEWEST_CONFIDENT} are needed, half of them held out "
            "to check int8." + f" Another {copies} look like copies, and do not count." * bool(copies),
            "Add pictures of what the model was trained on, or use PRECISION=fp32.",
        )
    search = confident[1::2][:_MOST_SEARCHED]
    searched = {picture.file for picture in search}
    held_out = [picture for picture in confident if picture.file not in searched]
    [(_, commonest)] = Counter(picture.best for picture in held_out).most_common(1)
    if commonest / len(held_out) >= minimum:
        raise InputError(
            f"{commonest} of CALIBRATE's {len(held_out)} held-out pictures have the same best class, so a "
            f"model that always answers with it would pass MIN_AGREEMENT={minimum:g}.",
            "Add pictures of the other classes, or raise MIN_AGREEMENT.",
        )
    unsure = [picture for picture in pictures if picture.score <= CONFIDENT]
    return Split([*search, *unsure][:_MOST_CALIBRATED], search, held_out, copies)


def agreeing(predictor: Predictor, model: Model, pictures: Iterable[Picture]) -> int:
    """How many keep the best class that the fp32 file gave them."""
    count = 0
    for picture in pictures:
        prepared = prepare(predictor, picture.file)
        row = model.run(prepared.array[None])[0]
        with _naming(picture.file):
            count += predictor.task.best_class(predictor.answer(row, prepared))[0] == picture.best
    return count


def _without_copies(predictor: Predictor, files: Sequence[Path]) -> Iterator[tuple[Path, Prepared]]:
    """A copy of a calibration picture would not be held out, whatever its name, format or size."""
    kept: list[NDArray[np.float32]] = []
    for file in files:
        prepared = prepare(predictor, file)
        planes = (Image.fromarray(plane).resize(_THUMBNAIL, Image.Resampling.BOX) for plane in prepared.array)
        thumbnail = np.concatenate([np.asarray(plane).ravel() for plane in planes])
        limit = _SAME * np.ptp(prepared.array, axis=(1, 2)).max()
        if not kept or np.abs(np.array(kept) - thumbnail).max(axis=1).min() > limit:
            kept.append(thumbnail)
            yield file, prepared


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except HookError as error:
        raise StepError(f"CALIBRATE: {file}: {error}", "Correct the hook, or remove that file.") from error
    except (PictureError, ServingError) as error:
        raise InputError(f"CALIBRATE: {file}: {error}", "Replace or remove that file.") from error
