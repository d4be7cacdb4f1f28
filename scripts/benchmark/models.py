"""Models that isolate one cost each."""

import torch
from torch import nn


def near_free() -> nn.Module:
    """With it, a server's time is all overhead: HTTP, decoding and resizing."""
    head = nn.Linear(3 * 4 * 4, 10)
    nn.init.normal_(head.weight, std=0.5)
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), head)


class _Grid(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, :, 28::56, 28::56]


def glance() -> nn.Module:
    """It reads 16 pixels. Even a pooling would cost more than the server's own work in the model process."""
    head = nn.Linear(3 * 4 * 4, 10)
    nn.init.normal_(head.weight, std=0.5)
    return nn.Sequential(_Grid(), nn.Flatten(), head)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.1 * torch.tanh(self.linear(x))


def stack(layers: int) -> nn.Module:
    """Size and work grow with `layers`. Six weigh as much as ResNet-50."""
    width = 2048
    body = (_Residual(width) for _ in range(layers))
    return nn.Sequential(
        nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(3 * 4 * 4, width), *body, nn.Linear(width, 10)
    )
