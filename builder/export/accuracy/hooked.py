"""The accuracy gate for a model with hooks, which may move the picture and reshape the answer."""

import copy
from dataclasses import replace
from typing import Any

from torchcrate.builder.errors import InputError
from torchcrate.builder.export.accuracy.base import Metric, Result
from torchcrate.serving.outputs import Row
from torchcrate.serving.predictor import Hooked, Predictor
from torchcrate.serving.tasks.base import Options

_KEEP_FORM = (
    "Let postprocess keep the form of the task's answer, with `size` and positions in the client's picture"
)


class Measurement:
    """Measures what the client receives if the metric can read it, and else the answer before postprocess."""

    def __init__(self, predictor: Predictor, metric: Metric) -> None:
        self._predictor, self._before = predictor, metric
        self._after = copy.deepcopy(metric) if predictor.reshapes else None
        self._moved: str | None = None  # the first picture whose answer lies in other pixels than its labels
        self._unread: int | None = None  # the first picture whose result the metric cannot read

    def add(self, at: int, row: Row, prepared: Hooked) -> None:
        options, file = self._before.options(), self._before.pictures[at]
        answer, size = self._predictor.answer(row, prepared, options), list(prepared.upright_size)
        if answer.get("size", size) != size:
            self._moved = self._moved or str(file)
        if not self._moved:
            self._before.add(at, answer)
        if not self._predictor.reshapes:
            return
        # A hook may choose among the classes that a client gets by default.
        options = replace(options, top_k=max(options.top_k, Options.top_k))
        result = self._predictor.postprocess(row, prepared, options)  # also if unread: it must not fail
        try:
            if self._after and "size" in answer and result["size"] != size:
                raise ValueError("another size")
            if self._after:
                self._after.add(at, result)
        except Exception:  # any JSON value may stand where the metric expects its own
            self._after, self._unread = None, at

    def result(self) -> Result:
        before: dict[str, Any] | None = None if self._moved else self._before.result()
        if self._after:
            return {
                **self._after.result(),
                "postprocess": "included",
                "before_postprocess": before and before["accuracy"],
            }
        if before is None:
            raise InputError(
                f"VALIDATE cannot be measured: preprocess changes the size of {self._moved}, or returns an "
                "array, so the boxes or masks do not lie in the pixels of its labels.",
                f"{_KEEP_FORM}; or leave VALIDATE out.",
            )
        return (
            {**before, "postprocess": "left out", "unread": self._unread}
            if self._predictor.reshapes
            else before
        )
