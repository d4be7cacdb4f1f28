"""torchvision's detectors, whichever source they came from. They resize and normalise their own input."""

from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from torchcrate.builder.sources import recipes
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.runtimes.pytorch import torchscript

_CLASS_COUNTS = (
    "roi_heads.box_predictor.cls_score.out_features",
    "head.classification_head.num_classes",
    "head.classification_head.num_columns",
)


def _transform(module: nn.Module) -> Any:
    """By name, so that it is found in a scripted model too, and without importing torchvision."""
    for part in module.modules():
        if getattr(part, "original_name", type(part).__name__) == "GeneralizedRCNNTransform":
            return part
    return None


def takes_list(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return torchscript.takes_list(module)
    return type(getattr(module, "transform", None)).__name__ == "GeneralizedRCNNTransform"


def recipe_of(module: nn.Module) -> Recipe | None:
    if (transform := _transform(module)) is None:
        return None
    if fixed := getattr(transform, "fixed_size", None):
        return recipes.for_detector((fixed[1], fixed[0]), "stretch")
    side = getattr(transform, "min_size", (800,))[-1]
    return recipes.for_detector((side, side), "pad")


def work_at(module: nn.Module, size: tuple[int, int]) -> None:
    """Keep a detector from scaling its input back to the size that it was built for."""
    if (transform := _transform(module)) is not None and getattr(transform, "fixed_size", True) is None:
        transform.min_size, transform.max_size = (min(size),), max(size)


def class_count(module: nn.Module) -> int | None:
    for path in _CLASS_COUNTS:
        with suppress(AttributeError):
            return int(attrgetter(path)(module))
    return None
