"""The recipe's last step in torch, so that a GPU is sent a byte for each value rather than four."""

import torch

from torchcrate.preprocessing.recipe import Recipe


class Normalise:
    """`pipeline.normalised` for a batch."""

    def __init__(self, recipe: Recipe, device: str) -> None:
        self._recipe = recipe
        self._mean, self._std = (
            torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)
            for values in (recipe.mean, recipe.std)
        )

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        planes = pixels.permute(0, 3, 1, 2)
        images = (planes.flip(1) if self._recipe.channels == "bgr" else planes).float()
        return images.div_(255 / self._recipe.pixel_scale).sub_(self._mean).div_(self._std)
