"""The one path from a picture's bytes to its answer, for export, accuracy gate, self-check and server."""

import base64
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from torchcrate.preprocessing import memory_pool, pipeline
from torchcrate.preprocessing.decode import decode
from torchcrate.preprocessing.limits import DEFAULT_LIMITS, Limits
from torchcrate.preprocessing.pipeline import Prepared
from torchcrate.preprocessing.recipe import Placement
from torchcrate.serving import hooks, tasks
from torchcrate.serving.errors import ServingError
from torchcrate.serving.folder import ModelFolder, ModelInfo
from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.runtimes.base import DEVICE_NORMALISE, Model
from torchcrate.serving.tasks import masks
from torchcrate.serving.tasks.base import Answer, Options
from torchcrate.serving.tasks.drawing import Canvas
from torchcrate.serving.tasks.schema import Schema

Result = Any  # what a client receives: the task's answer, or the JSON value that a hook made of it
Timer = Callable[[str], AbstractContextManager[object]]  # entered around a hook, with its name
SIMD_RESIZE = "simd-resize"  # the speed-up that resizes pictures of every size in SIMD
_DEFAULTS = Options()


@dataclass(frozen=True)
class Hooked(Prepared):
    """`placement` is that of the picture which `preprocess` returned, or of the input if it gave an array."""

    upright_size: tuple[int, int]
    # Decoded again for `postprocess`: a queue of decoded pictures would take many times the memory.
    data: bytes


class Predictor:
    """Holds no model: the server runs the steps on different threads, with its batcher between them."""

    def __init__(self, info: ModelInfo, limits: Limits = DEFAULT_LIMITS, path: Path | None = None) -> None:
        """`path` is the model folder. Its hooks are imported when they are first needed."""
        if info.hooks and path is None:
            raise ValueError("A model with hooks needs its folder: use Predictor.of.")
        self.info = info
        self.task = tasks.named(info.task)
        self._limits, self._path = limits, path
        self._hook_names = info.hooks.functions if info.hooks else ()
        self.reshapes = "postprocess" in self._hook_names  # then a result need not follow the task's schema
        self._normalises, self._simd = True, False

    @classmethod
    def of(cls, folder: ModelFolder, limits: Limits = DEFAULT_LIMITS) -> Self:
        return cls(folder.info, limits, folder.path)

    @cached_property
    def _hooks(self) -> hooks.Hooks:
        assert self._path and self.info.hooks
        return hooks.load(self._path, self.info.hooks)

    def use(self, speed_ups: Sequence[str]) -> None:
        """Get ready for many pictures, for a model that has passed the start-up check with these."""
        self._normalises, self._simd = DEVICE_NORMALISE not in speed_ups, SIMD_RESIZE in speed_ups
        memory_pool.reuse_memory()

    def preprocess(
        self,
        picture: bytes,
        reserve: Callable[[int], object] | None = None,
        *,
        exact: bool = False,
        timed: Timer = nullcontext,
    ) -> Prepared:
        """The model's input. Raises PictureError or HookError; see `prepare` for the options."""
        recipe = self.info.recipe
        how: dict[str, Any] = {"exact": exact, "simd": self._simd, "normalise": self._normalises}
        if not self._hook_names:
            return pipeline.prepare(picture, recipe, self._limits, reserve, **how)
        upright = pipeline.upright(picture, recipe, self._limits, reserve)
        size, seen = (upright.height, upright.width), self._seen(upright, timed)
        if isinstance(seen, Image.Image):
            self._limits.check(*seen.size)
            pipeline.fitting_bytes(*seen.size, recipe, self._limits)
            prepared = pipeline.from_picture(seen, recipe, **how)
        else:
            self._hooks.require_shape(seen, recipe.shape)
            prepared = Prepared(seen, Placement(recipe.size, (1.0, 1.0), (0.0, 0.0)))
        return Hooked(prepared.array, prepared.placement, size, picture if self.reshapes else b"")

    def stack(self, inputs: Sequence[Batch]) -> Batch:
        """One batch. Beside a tensor that a hook or a client made, pixels are normalised here after all."""
        if len({one.dtype for one in inputs}) > 1:
            recipe = self.info.recipe
            inputs = [pipeline.normalised(one, recipe) if one.dtype == np.uint8 else one for one in inputs]
        return np.stack(inputs)

    def answer(self, row: Row, prepared: Prepared, options: Options = _DEFAULTS) -> Answer:
        """The task's own answer, before any hook."""
        for name, values in row.items():
            # The extremes show any NaN or infinity, and need no second array.
            if (
                values.dtype.kind == "f"
                and values.size
                and not np.isfinite([values.min(), values.max()]).all()
            ):
                raise ServingError(f"The model's output {name} holds NaN or infinity for this picture.")
        return self.task.answer(row, self.info, prepared.placement, options)

    def postprocess(
        self, row: Row, prepared: Prepared, options: Options = _DEFAULTS, *, timed: Timer = nullcontext
    ) -> Result:
        answer = self.answer(row, prepared, options)
        if not self.reshapes:
            return answer
        assert isinstance(prepared, Hooked)
        picture = self._decoded(prepared.data)
        with timed("postprocess"):
            return self._hooks.postprocess(answer, row, picture)

    def answer_bytes(self, row: Row, prepared: Prepared) -> int:
        """The most memory that `postprocess` takes, besides a hook's own; 0 if it needs no thread."""
        size = self.task.answer_bytes(row, self.info, prepared.placement)
        if not (self.reshapes and isinstance(prepared, Hooked)):
            return size
        decoding = pipeline.DECODE_BYTES_PER_PIXEL * math.prod(prepared.upright_size)
        return max(size, decoding, sum(values.nbytes for values in row.values()) + decoding // 2)

    def predict(self, model: Model, batch: Sequence[Prepared], options: Options = _DEFAULTS) -> list[Result]:
        rows = model.run(self.stack([prepared.array for prepared in batch]))
        return [self.postprocess(*pair, options) for pair in zip(rows, batch, strict=True)]

    @property
    def schema(self) -> Schema:
        return {"description": "What the postprocess hook returns."} if self.reshapes else self.task.schema

    def as_object(self, result: Result) -> dict[str, Any]:
        """For a place where other keys stand beside it, which a hook's own keys must not replace."""
        return {"result": result} if self.reshapes else dict(result)

    def for_torchserve(self, result: Result) -> Any:
        return result if self.reshapes else self.task.for_torchserve(result)

    @property
    def may_answer_png(self) -> bool:
        return self.reshapes or self.task.answers_png

    def png(self, result: Result) -> bytes | None:
        """None unless the result is a picture."""
        if isinstance(result, hooks.PictureResult):
            return base64.b64decode(result["png"])
        return self.task.png(result) if self.task.answers_png and not self.reshapes else None

    def draw(self, picture: bytes, result: Result) -> Image.Image:
        """On the picture that the model saw. Raises ServingError for what cannot be drawn."""
        if isinstance(result, hooks.PictureResult):
            return masks.decoded(result["png"])
        if self.reshapes:
            raise ServingError("The postprocess hook's result cannot be drawn. Let it return a picture.")
        seen = self._seen(upright := self._decoded(picture), nullcontext)
        if not isinstance(seen, Image.Image) and "size" in result:
            raise ServingError("The answer cannot be drawn, because the preprocess hook returns an array.")
        canvas = Canvas(seen if isinstance(seen, Image.Image) else upright)
        self.task.draw(canvas, result)
        return canvas.picture

    def _decoded(self, picture: bytes) -> Image.Image:
        return decode(picture, self._limits, white_level=self.info.recipe.white_level)

    def _seen(self, upright: Image.Image, timed: Timer) -> Image.Image | np.ndarray[Any, Any]:
        if "preprocess" not in self._hook_names:
            return upright
        with timed("preprocess"):
            return self._hooks.preprocess(upright)
