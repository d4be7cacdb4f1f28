"""Any outputs, returned as they are."""

import numpy as np

from torchcrate.preprocessing.recipe import Placement
from torchcrate.serving import comparison
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.tasks import agreement
from torchcrate.serving.tasks.base import Answer, Change, Options, Outputs, Task
from torchcrate.serving.tasks.schema import record

_RELATIVE_ERROR = 0.02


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

    def change(self, new: Answer, old: Answer) -> Change:
        return Change(_gap(new, old).error)


def _gap(actual: Answer, expected: Answer) -> comparison.Gap:
    got, want = ({name: np.array(v) for name, v in each["outputs"].items()} for each in (actual, expected))
    return comparison.incomparable(got, want) or comparison.largest_gap(got, want)
