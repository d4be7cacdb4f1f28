"""A classifier that names a picture's strongest colour, and pictures for it."""

import numpy as np
import torch
from PIL import Image
from torch import nn

LAYERS = 6


def model(ruined=()):
    """Each convolution passes red, green and blue on, beside a fourth channel that is always zero.

    A `ruined` one has huge weights for that channel. They change nothing in fp32, but in int8 its other
    weights round to zero.
    """
    parts = {}
    for at in range(LAYERS):
        convolution, norm = nn.Conv2d(4 if at else 3, 4, 1, bias=False), nn.BatchNorm2d(4)
        with torch.no_grad():
            convolution.weight.zero_()[:3, :3, 0, 0] = torch.eye(3) * (
                1 + at / 100
            )  # equal ones would be merged
            convolution.weight[:3, 3:] = 1000 * (at in ruined)
            norm.bias[:3] = 0 if at else 3
        parts |= {f"conv{at}": convolution, f"norm{at}": norm, f"relu{at}": nn.ReLU()}
    head = nn.Linear(4, 3, bias=False)
    head.weight.data = 2 * (torch.eye(3, 4) - 1 / 3)
    network = nn.Sequential()
    for name, part in {**parts, "pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "head": head}.items():
        network.add_module(name, part)
    return network.eval()


def pictures(folder, count=120, colours=(0, 1, 2), strength=120, seed=0):
    """Patchworks, in a subfolder for each colour."""
    random = np.random.default_rng(seed)
    for at in range(count):
        colour = colours[at % len(colours)]
        patches = random.integers(0, 130, (6, 8, 3), dtype=np.uint8)
        patches[..., colour] += strength
        (subfolder := folder / ("red", "green", "blue")[colour]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(patches).resize((192, 128), Image.BICUBIC).save(subfolder / f"{seed}-{at}.png")
    return folder
