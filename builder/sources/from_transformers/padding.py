"""DETR on a padded input, with the answer that it gives for the picture alone.

Its pixel mask hides padding only from the attention layers. The backbone still sees it, which changes
the features near the picture's edge. So the padding is set to zero before each layer that reads a pixel's
neighbours: that is what such a layer finds beyond the edge of an input without padding.
"""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcrate.builder.errors import InputError
from torchcrate.builder.sources.from_transformers.wrappers import Detections
from torchcrate.preprocessing.recipe import Recipe

_RESNET_LAYERS = ("Conv2d", "BatchNorm2d", "MaxPool2d", "ReLU", "Identity")


class MaskedDetections(Detections):
    """For a model that learned with its padding: it only gets the pixel mask."""

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self.model(pixel_values=images, pixel_mask=_picture_in(images)[0], return_dict=True)
        return self.decoded(outputs, images.shape[2], images.shape[3])


class PaddedDetections(Detections):
    def forward(self, images: Tensor) -> dict[str, Tensor]:
        mask, height, width = _picture_in(images)

        def zeroed(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0] * _scaled(mask, inputs[0])[:, None]

        def with_exact_masks(_: nn.Module, inputs: Any, levels: Any) -> list[tuple[Tensor, Tensor]]:
            return [(features, _scaled(mask, features)) for features, _ in levels]

        with ExitStack() as hooks:
            backbone = _backbone(self.model)
            hooks.enter_context(backbone.register_forward_hook(with_exact_masks))
            for layer in backbone.modules():
                if isinstance(layer, nn.Conv2d | nn.MaxPool2d) and layer.kernel_size != (1, 1):
                    hooks.enter_context(layer.register_forward_pre_hook(zeroed))
            outputs = self.model(pixel_values=images, pixel_mask=mask, return_dict=True)
        return self.decoded(outputs, height, width)


def _picture_in(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its mask, height and width. The picture lies at the top left, and ends where only zeros follow."""
    filled = (images != 0).any(1)
    height, width = _extent(filled.any(2)), _extent(filled.any(1))
    rows, columns = (torch.arange(images.shape[axis], device=images.device) for axis in (2, 3))
    return (rows < height)[:, :, None] & (columns < width)[:, None, :], height, width


def check_backbone(model: Any, title: str) -> None:
    """Refuse a model for which the padding would change the answer."""
    layers = {type(part).__name__ for part in _backbone(model).modules() if not any(part.children())}
    if others := sorted(name for name in layers if not name.endswith(_RESNET_LAYERS)):
        raise InputError(
            f"The backbone of {title} has a {others[0]} layer, from which padding cannot be hidden.",
            "Save the model with a processor whose size has a height and a width.",
        )


def check_mean(recipe: Recipe) -> None:
    levels = np.array(recipe.mean) * 255 / recipe.pixel_scale
    if recipe.pad_color is None and np.allclose(levels, levels.round(), rtol=0, atol=1e-3):
        raise InputError(
            f"With a mean of {recipe.mean}, one colour is normalised to zero, which marks padding.",
            "Save the model with a processor whose size has a height and a width.",
        )


def _backbone(model: Any) -> nn.Module:
    backbone: nn.Module = getattr(model.model.backbone, "conv_encoder", model.model.backbone)
    return backbone


def _extent(filled: Tensor) -> Tensor:
    """[batch, 1]: the length up to the last true value. An input of zeros keeps one pixel."""
    places = torch.arange(1, filled.shape[1] + 1, device=filled.device)
    return (filled * places).amax(1, keepdim=True).clamp(min=1)


def _scaled(mask: Tensor, features: Tensor) -> Tensor:
    """Each of a ResNet's strides keeps every second pixel, from the first."""
    while mask.shape[1:] != features.shape[2:]:
        mask = mask[:, ::2, ::2]
    return mask
