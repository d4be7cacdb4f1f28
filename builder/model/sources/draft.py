"""What a source knows of its model, before the user's settings have their say."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import nn

from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.folder import Task


@dataclass
class Draft:
    """`task`, `recipe` and `labels` are None where the source does not know them."""

    module: nn.Module
    source: str
    licence: str | None = None
    task: Task | None = None
    recipe: Recipe | None = None
    # False where the recipe and labels are only the architecture's usual ones.
    is_certain: bool = False
    labels: tuple[str, ...] | None = None
    # True where the labels were saved with the weights.
    has_own_labels: bool = False
    # Where it is known, a model at its own size need not be run to find out.
    classes: int | None = None
    notes: list[str] = field(default_factory=list)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
