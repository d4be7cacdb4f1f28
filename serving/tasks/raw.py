"""Any outputs, returned as they are."""

from torchcrate.preprocessing.recipe import Placement
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.tasks.base import Answer, Options, Outputs, Task
from torchcrate.serving.tasks.schema import record


class Raw(Task):
    expects = "tensors"
    schema = record(outputs={"type": "object"})
    stores_answer = False

    def accepts(self, outputs: Outputs) -> bool:
        return True

    def answer(self, row: Row, info: ModelInfo, placement: Placement, options: Options) -> Answer:
        return {"outputs": {name: values.tolist() for name, values in row.items()}}
