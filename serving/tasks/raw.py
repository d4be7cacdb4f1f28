"""Any outputs, returned as they are."""

import numpy as np

from torchcrate.preprocessing.recipe import Placement
from torchcrate.serving import comparison
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.tasks import agreement
from torchcrate.serving.tasks.base import Answer, Options, Outputs, Task
from torchcrate.serving.tasks.schema import record

_RELATIVE_ERROR = 0.02


class Raw(Task):
    expects = "tensors"
    schema = record(outputs={"type": "object"})
    stores_answer = False

    def accepts(self, outputs: Outputs) -> bool:
        return True

    def answer(self, row: Row, info: ModelInfo, placement: Placement, options: Options) -> Answer:
        return {"outputs": {name: values.tolist() for name, values in row.items()}}

    def compare_answers(self, actual: Answer, expected: Answer, info: ModelInfo) -> str | None:
        got, want = (
            {name: np.array(v) for name, v in each["outputs"].items()} for each in (actual, expected)
        )
        gap = comparison.incomparable(got, want) or comparison.largest_gap(got, want)
        return None if gap.error <= _RELATIVE_ERROR * agreement.slack(info) else f"the outputs differ: {gap}"
