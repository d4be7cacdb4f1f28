"""What the gate asks of a metric."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.tasks.base import Answer, Options
from torchcrate.serving.tasks.classes import named

Result = dict[str, Any]


class Metric(ABC):
    """Reads the labels when it is made, and is then pickled to the worker that runs the model."""

    library: ClassVar[str | None] = None  # the module that computes it, from the extra `accuracy`
    pictures: list[Path]

    def __init__(self, root: Path, info: ModelInfo) -> None:
        self.info = info

    def options(self) -> Options:
        return Options()

    @abstractmethod
    def truth(self) -> object:
        """JSON values that change whenever a label does."""

    @abstractmethod
    def add(self, at: int, answer: Answer) -> None:
        """Take the answer for `pictures[at]`, and keep only what the result needs."""

    @abstractmethod
    def result(self) -> Result:
        """`accuracy`, and `classes`, each with its `label`, `index`, `accuracy` and `total`."""

    @abstractmethod
    def remark(self, row: Result) -> str:
        """What follows the figure of one of the result's classes in the table."""

    def mean_of(self, rows: dict[int, tuple[float, int]]) -> Result:
        """The result, from each class's figure and total."""
        classes = [
            {**named(index, self.info.labels), "accuracy": float(figure), "total": int(total)}
            for index, (figure, total) in sorted(rows.items())
        ]
        return {"accuracy": float(sum(figure for figure, _ in rows.values()) / len(rows)), "classes": classes}
