"""The start-up check of `simd-resize`, the speed-up that changes the model's input and not the model."""

import io

import numpy as np

from torchcrate.preprocessing.decode import decode
from torchcrate.preprocessing.pipeline import Prepared
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.predictor import SIMD_RESIZE, Predictor
from torchcrate.serving.runtimes.base import Model
from torchcrate.serving.tasks.base import EVERYTHING

_PHOTOGRAPH_SIZE = (500, 375)


def difference(model: Model, folder: ModelFolder, batch_size: int) -> str | None:
    """How the sample's answer moves, if by more than export lets it differ from the model's library.

    The outputs' own tolerance is for rounding inside the model, and other pixels would never meet it.
    """
    predictor = Predictor.of(folder)
    predictor.use([SIMD_RESIZE])
    sample = folder.sample_file.read_bytes()
    inputs = _both_ways(predictor, sample)
    if np.array_equal(inputs[0].array, inputs[1].array):
        # A sample that is tall, or has the input's size already, would prove nothing.
        file = io.BytesIO()
        decode(sample, white_level=folder.info.recipe.white_level).resize(_PHOTOGRAPH_SIZE).save(file, "BMP")
        inputs = _both_ways(predictor, file.getvalue())
    with model.exact():
        actual, expected = (
            predictor.answer(model.run(np.repeat(each.array[None], batch_size, axis=0))[0], each, EVERYTHING)
            for each in inputs
        )
    return predictor.task.compare_answers(actual, expected, folder.info)


def _both_ways(predictor: Predictor, picture: bytes) -> tuple[Prepared, Prepared]:
    return predictor.preprocess(picture), predictor.preprocess(picture, exact=True)
