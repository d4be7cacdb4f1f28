"""One vector for each picture, as the model gives it."""

import math

import numpy as np

from torchcrate.preprocessing.recipe import Placement
from torchcrate.serving import comparison
from torchcrate.serving.errors import ServingError
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.tasks import agreement
from torchcrate.serving.tasks.base import Answer, Change, Options, Outputs, Task
from torchcrate.serving.tasks.schema import NUMBER, array, record

_NAMES = ("embedding", "embeddings", "image_embeds", "pooler_output")
_COSINE_DISTANCE = 5e-4
_LENGTH_TOLERANCE = 0.01
_CHANGE_TOLERANCE = 0.005  # between two versions of a model


class Embedding(Task):
    expects = 'one vector for each picture, or several outputs of which one is called "embedding"'
    schema = record(embedding=array(NUMBER))
    output_name = "embedding"
    stores_answer = False
    change_measure = "the distance between the vectors, relative to the length of the first"

    def accepts(self, outputs: Outputs) -> bool:
        return _vector_name(outputs) is not None

    def answer(self, row: Row, info: ModelInfo, placement: Placement, options: Options) -> Answer:
        if (name := _vector_name(row)) is None:
            raise ServingError(f"None of the model's outputs ({', '.join(row)}) is the embedding.")
        return {"embedding": row[name].ravel().tolist()}

    def compare_answers(self, actual: Answer, expected: Answer, info: ModelInfo) -> str | None:
        got, want = (np.array(answer["embedding"], np.float64) for answer in (actual, expected))
        if got.shape != want.shape:
            return f"the vectors differ: the embedding has {got.size} values instead of {want.size}"
        if np.array_equal(got, want):
            return None
        lengths, slack = (np.linalg.norm(got), np.linalg.norm(want)), agreement.slack(info)
        cosine = got @ want / (lengths[0] * lengths[1] or 1)
        if not cosine >= 1 - _COSINE_DISTANCE * slack:
            return f"the vectors differ: their cosine is {cosine:.5f}"
        if abs(lengths[0] / lengths[1] - 1) > _LENGTH_TOLERANCE * slack:
            return (
                f"the vectors differ in length, {lengths[0]:.4g} instead of {lengths[1]:.4g}, "
                "so one of them is normalised or scaled"
            )
        return None

    def change(self, new: Answer, old: Answer, info: ModelInfo) -> Change:
        got, want = (np.array(answer["embedding"], np.float64) for answer in (new, old))
        if got.shape != want.shape:
            return Change(math.inf)
        error = comparison.relative_error(got, want)
        if error <= _CHANGE_TOLERANCE * agreement.slack(info):
            return Change(error)
        return Change(error, self.compare_answers(new, old, info) or f"the vector moves by {error:.1%}")


def _vector_name(outputs: Outputs) -> str | None:
    """The output with a usual name, or else the only vector. Tokens and feature maps are no vectors."""
    found = [name for name in _NAMES if name in outputs][:1] or list(outputs)
    found = [name for name in found if outputs[name].squeeze().ndim == 1]
    return found[0] if len(found) == 1 else None
