"""A toy task: three outputs are red, green and blue."""

from torchcrate.serving.tasks.base import Task
from torchcrate.serving.tasks.schema import NUMBER, record


class Colour(Task):
    expects = "values of shape [batch, 3]"
    schema = record(red=NUMBER, green=NUMBER, blue=NUMBER)

    def accepts(self, outputs):
        return "output" in outputs and outputs["output"].shape[1:] == (3,)

    def answer(self, row, info, placement, options):
        return dict(zip(("red", "green", "blue"), row["output"].tolist(), strict=True))
