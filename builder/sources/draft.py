"""What a source knows of its model, before the user's settings have their say. Imports no torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torchcrate.builder.sources import recipes
from torchcrate.preprocessing.recipe import Recipe

if TYPE_CHECKING:
    from torch import nn

    from torchcrate.builder.sources.library import Library
    from torchcrate.builder.sources.stated.statements import Stated


@dataclass
class Draft:
    """`task`, `recipe` and `labels` are None where the source does not know them."""

    module: "nn.Module"
    source: str
    licence: str | None = None
    task: str | None = None
    recipe: Recipe | None = None
    # False where the recipe and labels are only the architecture's usual ones.
    is_certain: bool = False
    # Those of "recipe" and "task" that the source has, but only as someone's assumption.
    assumed: tuple[str, ...] = ()
    labels: tuple[str, ...] | None = None
    # True where the labels were saved with the weights.
    has_own_labels: bool = False
    # Where it is known, a model at its own size need not be run to find out.
    classes: int | None = None
    # A name that may hint at the task, such as the factory's.
    hint: str = ""
    library: "Library | None" = None
    # What a checkpoint or config says of the recipe and task, as values of the settings of these names.
    stated: dict[str, Any] = field(default_factory=dict)
    # Everything that came with stored weights, from which `stated` is filled.
    statements: "Stated | None" = None
    notes: list[str] = field(default_factory=list)


def of_module(module: "nn.Module", source: str) -> Draft:
    from torch import nn

    from torchcrate.builder import private_api

    if (compiled := getattr(module, private_api.COMPILED_MODEL, None)) is not None:
        return of_module(compiled, source)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return of_module(module.module, source)
    return Draft(module, source, recipe=recipes.from_timm(getattr(module, "pretrained_cfg", {})))
