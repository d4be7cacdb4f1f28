"""Random weights that can prove something.

As built, a ViT gives zeros, an EfficientNet's signal fades to nothing and a detector finds no box. A check
of such outputs would pass whatever went wrong, so the layers are rescaled until the input gets through.
"""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchcrate.builder.sources.runner import Runner, tensors_in
from torchcrate.preprocessing.pipeline import prepare
from torchcrate.preprocessing.recipe import Recipe

_CAT = Path(__file__).parents[1] / "sample" / "cat.png"
_LAYERS = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)
_LEAST_CHANGE = 0.02
_SANE_PEAKS = (1e-2, 1e3)
# At this size SiLU acts much like ReLU. Near 1, each would amplify a difference in pictures' contrast.
_SIZE_BEFORE_SWISH = 8


def enliven(run: Runner, recipe: Recipe, is_detector: bool) -> bool:
    """Returns whether any weight was changed."""
    pictures = _pictures(recipe)
    # An untrained detector's scores all lie close to its prior, and so does its threshold.
    if not is_detector and _responds(run(pictures[:1]), run(pictures[1:])):
        return False
    _rescale(run, pictures[:1])
    return True


def _pictures(recipe: Recipe) -> Tensor:
    """A photograph, and the same upside down, in other colours and under noise."""
    cat = torch.from_numpy(prepare(_CAT.read_bytes(), recipe).array)
    noise = torch.randn(cat.shape, generator=torch.Generator().manual_seed(0))
    return torch.stack([cat, cat.flip(0, 1) + noise * cat.std() / 2])


def _responds(first: Any, second: Any) -> bool:
    return all(
        one.shape != other.shape
        or (
            _SANE_PEAKS[0] < float(one.abs().max()) < _SANE_PEAKS[1]
            and float((one - other).norm() / one.norm()) > _LEAST_CHANGE
        )
        for one, other in zip(tensors_in(first), tensors_in(second), strict=False)
        if one.is_floating_point() and one.numel()
    )


def _rescale(run: Runner, pictures: Tensor) -> None:
    """Give each layer an output of a set size, in the order that they run."""
    generator = torch.Generator().manual_seed(0)
    done: set[nn.Module] = set()
    has_swish = any(isinstance(part, nn.SiLU | nn.Hardswish) for part in run.module.modules())
    hidden_size = _SIZE_BEFORE_SWISH if has_swish else 1

    def scale(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        size = float(output.double().square().mean().sqrt())
        if layer in done or not 0 < size < math.inf:
            return output
        done.add(layer)
        wanted = hidden_size if layer.bias is None else 1  # heads and gates have a bias
        # A power of two is exact, and the same on every CPU and thread count.
        factor = 2.0 ** round(math.log2(wanted / size))
        layer.get_parameter("weight").mul_(factor)
        return output * factor

    with ExitStack() as hooks:
        for layer in run.module.modules():
            if isinstance(layer, _LAYERS) and isinstance(layer.weight, nn.Parameter):
                if not layer.weight.any():
                    layer.weight.normal_(generator=generator)
                if layer.bias is not None:
                    layer.bias.zero_()
                hooks.enter_context(layer.register_forward_hook(scale))
        run(pictures)
