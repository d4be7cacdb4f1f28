"""Any outputs, returned as they are."""

import math

import numpy as np

from torchcrate.preprocessing.recipe import Placement
from torchcrate.serving import comparison
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.tasks import agreement
from torchcrate.serving.tasks.base import Answer, Change, Options, Outputs, Task
from torchcrate.serving.tasks.schema import record

_RELATIVE_ERROR = 0.02
_OF_VALUE, _OF_LARGEST = 1e-3, 1e-4  # between versions, a value may change by the sum of these shares


class Raw(Task):
    expects = "tensors"
    schema = record(outputs={"type": "object"})
    stores_answer = False
    change_measure = "the largest relative error of an output"

    def accepts(self, outputs: Outputs) -> bool:
        return True

    def answer(self, row: Row, info: ModelInfo, placement: Placement, options: Options) -> Answer:
        return {"outputs": {name: values.tolist() for name, values in row.items()}}

    def compare_answers(self, actual: Answer, expected: Answer, info: ModelInfo) -> str | None:
        gap = _gap(actual, expected)
        return None if gap.error <= _RELATIVE_ERROR * agreement.slack(info) else f"the outputs differ: {gap}"

    def change(self, new: Answer, old: Answer, info: ModelInfo) -> Change:
        """Value by value: in an output that holds pixels beside scores, the whole's error hides a score."""
        got, want = _arrays(new), _arrays(old)
        if math.isinf(error := _gap(new, old).error):
            return Change(error)
        for name, values in want.items():
            before = values.astype(np.float64)
            excess = np.abs(got[name] - before)
            if values.dtype.kind == "f":
                limit = _OF_VALUE * np.abs(before) + _OF_LARGEST * np.abs(before).max(initial=0)
                excess -= limit * agreement.slack(info)
            if excess.max(initial=0) > 0:
                at = np.unravel_index(excess.argmax(), excess.shape)
                place = "".join(f"[{index}]" for index in at)
                return Change(error, f"{name}{place} is {got[name][at]:.6g} instead of {values[at]:.6g}")
        return Change(error)


def _arrays(answer: Answer) -> Row:
    return {name: np.array(values) for name, values in answer["outputs"].items()}


def _gap(actual: Answer, expected: Answer) -> comparison.Gap:
    got, want = _arrays(actual), _arrays(expected)
    return comparison.incomparable(got, want) or comparison.largest_gap(got, want)
