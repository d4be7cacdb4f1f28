"""Random weights that can prove something.

As built, a ViT gives zeros, an EfficientNet's signal fades to nothing and a detector finds no box. A check
of such outputs would pass whatever went wrong, so the layers are rescaled until the input gets through.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchcrate.builder.model.sources.probe import Runner, tensors_in

_LAYERS = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)
_LEAST_CHANGE = 0.02
_SANE_PEAKS = (1e-2, 1e3)


def enliven(run: Runner, size: tuple[int, int], is_detector: bool) -> bool:
    """Returns whether any weight was changed."""
    pictures = _pictures(size)
    # An untrained detector's scores all lie close to its prior, and so does its threshold.
    if not is_detector and _responds(run(pictures[:1]), run(pictures[1:])):
        return False
    _rescale(run, pictures[:1] if is_detector else pictures)
    return True


def _pictures(size: tuple[int, int]) -> Tensor:
    """Patches of colour under some noise: pooling would average pure noise to one value."""
    generator = torch.Generator().manual_seed(0)
    patches = torch.randn(2, 3, 4, 4, generator=generator)
    return nn.functional.interpolate(patches, size) + torch.randn(2, 3, *size, generator=generator) / 2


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
    """Give each layer an output of about unit size, in the order that they run."""
    generator = torch.Generator().manual_seed(0)
    done: set[nn.Module] = set()

    def scale(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        size = float(output.double().square().mean().sqrt())
        if layer in done or not 0 < size < math.inf:
            return output
        done.add(layer)
        # A power of two is exact, and the same on every CPU and thread count.
        factor = 2.0 ** -round(math.log2(size))
        layer.get_parameter("weight").mul_(factor)
        return output * factor

    hooks = []
    for layer in run.module.modules():
        if isinstance(layer, _LAYERS) and isinstance(layer.weight, nn.Parameter):
            if not layer.weight.any():
                layer.weight.normal_(generator=generator)
            if layer.bias is not None:
                layer.bias.zero_()
            hooks.append(layer.register_forward_hook(scale))
    try:
        run(pictures)
    finally:
        for hook in hooks:
            hook.remove()
