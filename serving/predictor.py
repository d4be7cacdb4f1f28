"""The one path from a picture's bytes to its answer, for export, accuracy gate, self-check and server."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from torchcrate.preprocessing.decode import decode
from torchcrate.preprocessing.limits import DEFAULT_LIMITS, Limits
from torchcrate.preprocessing.pipeline import Prepared, prepare
from torchcrate.serving import tasks
from torchcrate.serving.errors import ServingError
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.runtimes.base import Model
from torchcrate.serving.tasks.base import Answer, Options
from torchcrate.serving.tasks.drawing import Canvas

_DEFAULTS = Options()


class Predictor:
    """Holds no model: the server runs the steps on different threads, with its batcher between them."""

    def __init__(self, info: ModelInfo, limits: Limits = DEFAULT_LIMITS) -> None:
        self.info = info
        self.task = tasks.named(info.task)
        self._limits = limits

    def preprocess(
        self, picture: bytes, reserve: Callable[[int], object] | None = None, *, exact: bool = False
    ) -> Prepared:
        """The model's input. Raises PictureError; see `prepare` for the options."""
        return prepare(picture, self.info.recipe, self._limits, reserve, exact=exact)

    def postprocess(self, row: Row, prepared: Prepared, options: Options = _DEFAULTS) -> Answer:
        for name, values in row.items():
            # The extremes show any NaN or infinity, and need no second array.
            if (
                values.dtype.kind == "f"
                and values.size
                and not np.isfinite([values.min(), values.max()]).all()
            ):
                raise ServingError(f"The model's output {name} holds NaN or infinity for this picture.")
        return self.task.answer(row, self.info, prepared.placement, options)

    def predict(self, model: Model, batch: Sequence[Prepared], options: Options = _DEFAULTS) -> list[Answer]:
        rows = model.run(np.stack([prepared.array for prepared in batch]))
        return [self.postprocess(*pair, options) for pair in zip(rows, batch, strict=True)]

    def draw(self, picture: bytes, answer: Answer) -> Image.Image:
        canvas = Canvas(decode(picture, self._limits, white_level=self.info.recipe.white_level))
        self.task.draw(canvas, answer)
        return canvas.picture
