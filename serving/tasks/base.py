"""The Task protocol. Subclass it for its defaults, which suit a model with plain tensor outputs."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

from torchcrate.preprocessing.recipe import Fit, Placement
from torchcrate.serving import comparison, outputs
from torchcrate.serving.comparison import Gap
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.tasks.schema import Schema

if TYPE_CHECKING:
    from torchcrate.serving.tasks.drawing import Canvas

Answer = dict[str, Any]
# A model's outputs for a batch of one picture, by name, with the batch dimension.
Outputs = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Options:
    """What a client may ask for. `check` is called during a long answer, and stops it by raising."""

    top_k: int = 5
    min_score: float = 0.05
    check: Callable[[], None] = lambda: None


EVERYTHING = Options(top_k=sys.maxsize, min_score=0)


@dataclass(frozen=True)
class Change:
    """How far two answers for one picture are apart. `finding` is a difference too large for rounding."""

    amount: float
    finding: str | None = None


@dataclass(frozen=True)
class Clues:
    """What hints at a model's task, beside its outputs."""

    input_size: tuple[int, int]
    names: str  # of the factory and the model's class
    layers: Mapping[str, tuple[int, ...]]  # the shapes of the weight matrices and kernels, in order


class Task(Protocol):
    expects: str  # the outputs that it accepts, in words
    schema: Schema  # of its answer
    output_name: str = "output"  # for a model that returns one tensor
    default_fit: Fit | None = None  # replaces an assumed crop, which would leave the edges unanswered
    has_classes: bool = False
    has_best_class: bool = False  # one class is the answer, so int8's gate can compare it: see `best_class`
    has_background: bool = False  # class 0 is usually "nothing"
    has_scores: bool = False  # one output holds scores, which may be probabilities: see `scores_name`
    dynamic_shapes: bool = False  # the outputs' shapes depend on the picture
    stores_answer: bool = True  # False if the answer only repeats the outputs, which are stored anyway
    drawable: bool = False
    answers_png: bool = False  # a client may ask for `png` in place of the JSON
    metric: str | None = None  # what the accuracy gate measures
    change_measure: str | None = None  # what the amount of a `change` is, in words
    min_working_pixels: int = 0  # the size to which such models enlarge their input themselves

    def accepts(self, outputs: Outputs) -> bool:
        """Whether the outputs have the form that `expects` describes."""

    def is_likely(self, outputs: Outputs, clues: Clues) -> bool:
        """Whether to assume this task for accepted outputs, where the user named none."""
        return True

    def class_count(self, outputs: Outputs) -> int | None:
        """None if the outputs do not show it."""
        return None

    def rows(self, output: Any, count: int, to_array: Callable[[Any], NDArray[Any]]) -> list[Row]:
        """Split what the model returned for `count` pictures."""
        return outputs.split(outputs.arrays_of(output, self.output_name, to_array), count)

    def varying_outputs(self, row: Row) -> Sequence[str]:
        """The outputs whose first dimension depends on the picture."""
        return ()

    def compare(self, actual: Row, expected: Row, tolerance: float) -> Gap:
        return comparison.incomparable(actual, expected) or comparison.largest_gap(actual, expected)

    def is_empty(self, row: Row) -> bool:
        """Whether the model found nothing, so that matching this row would prove nothing."""
        return False

    def answer(self, row: Row, info: ModelInfo, placement: Placement, options: Options) -> Answer:
        """JSON values that follow `schema`."""

    def compare_answers(self, actual: Answer, expected: Answer, info: ModelInfo) -> str | None:
        """How two answers for one picture differ by more than `info.precision` explains, or None.

        The words begin with what differs: "the scores differ: ...". Make `actual` with `EVERYTHING`.
        Class names are compared only if `info` has labels.
        """
        raise NotImplementedError

    def change(self, new: Answer, old: Answer, info: ModelInfo) -> Change:
        """Between two versions' answers, which list every class. Called only if `change_measure` is set.

        `compare_answers` allows for another library's resizing and interpolation. Two versions share ours,
        so this finds what would hide within that allowance.
        """
        raise NotImplementedError

    def best_class(self, answer: Answer) -> tuple[int, float]:
        """Its index and its score. Called only if `has_best_class`."""
        raise NotImplementedError

    def answer_bytes(self, row: Row, info: ModelInfo, placement: Placement) -> int:
        """The most memory that making and encoding an answer takes; 0 if it is too quick to need a thread."""
        return 64 * sum(values.size for values in row.values())  # a Python float in a list, and its text

    def assumed_planes(self, classes: int | None) -> int:
        """How many input-sized planes the outputs hold, for an image whose label gives no output size."""
        return 0

    def draw(self, canvas: "Canvas", answer: Answer) -> None:
        """Called only if `drawable`."""
        raise NotImplementedError

    def png(self, answer: Answer) -> bytes:
        """Called only if `answers_png`."""
        raise NotImplementedError

    def for_torchserve(self, answer: Answer) -> Any:
        """The answer as TorchServe's handler for this task would give it."""
        return answer


def scores_name(names: Sequence[str]) -> str:
    """The output that holds the class scores."""
    return next((name for name in ("logits", "out") if name in names), names[0])


def scores_in(outputs: Outputs) -> NDArray[Any] | None:
    """None unless the scores are floats with a class dimension."""
    scores = outputs[scores_name(list(outputs))] if outputs else None
    return scores if scores is not None and scores.dtype.kind == "f" and scores.ndim >= 2 else None


def scores_of(row: Row, info: ModelInfo) -> NDArray[Any]:
    return row[scores_name([spec.name for spec in info.outputs])]


def scores_shape(info: ModelInfo) -> tuple[int, ...]:
    shapes = {spec.name: spec.shape for spec in info.outputs}
    return shapes[scores_name(list(shapes))]
