"""A model in memory with everything that is known about it: what every source gives to the export."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from torchcrate.builder.sources.library import Library
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.folder import Basis, Weights


@dataclass(frozen=True)
class Origins:
    """Where the recipe, task and labels came from."""

    # Of "recipe", "task" and "labels", before any comparison with the library.
    provenance: Mapping[str, Basis] = field(default_factory=dict)
    # Those parts, and "model", that depart from the source's own on purpose, with the settings that say so.
    changed_by: Mapping[str, str] = field(default_factory=dict)
    # False where the library knows only the architecture, so agreeing with it says nothing of training.
    is_certain: bool = False


@dataclass(frozen=True)
class Loaded:
    """`module(batch, **forward_args)` takes a normalised NCHW fp32 batch of `recipe.size`.

    `module` is on the CPU, in fp32 and eval mode, without gradients. It is a `torch.jit.ScriptModule`
    when MODEL is a TorchScript file, and a scripted detector then returns `(losses, detections)`.

    `takes_list` marks torchvision's detectors, whose scripted `forward` wants a list of CHW tensors.
    `notes` are for the user, on cached runs too.
    """

    module: nn.Module
    task: str
    recipe: Recipe
    labels: tuple[str, ...] | None
    weights: Weights
    forward_args: Mapping[str, Any] = field(default_factory=dict)
    takes_list: bool = False
    notes: tuple[str, ...] = ()
    library: Library | None = None
    origins: Origins = field(default_factory=Origins)
