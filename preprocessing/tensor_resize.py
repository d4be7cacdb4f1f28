"""torchvision's antialiased resize of a uint8 tensor, without torch.

It is Pillow's filter with weights of 16 bits. Sums are of integers, so every machine gives the same bits.
"""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchcrate.preprocessing.recipe import Interpolation

_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}


def resized(picture: Image.Image, size: tuple[int, int], kind: Interpolation) -> Image.Image:
    """`size` is (width, height). The horizontal pass comes first, and is rounded to 8 bits."""
    for length in size:
        pixels = np.asarray(picture.transpose(Image.Transpose.TRANSPOSE))
        picture = Image.fromarray(_with_rows(pixels, length, kind))
    return picture


def _with_rows(pixels: NDArray[np.uint8], count: int, kind: Interpolation) -> NDArray[np.uint8]:
    if count == len(pixels):
        return pixels
    if kind == "nearest":
        nearest = np.arange(count, dtype=np.float32) * (np.float32(len(pixels)) / np.float32(count))
        return np.asarray(pixels[np.minimum(nearest.astype(int), len(pixels) - 1)])
    starts, weights, bits = _weights(len(pixels), count, kind)
    result = np.empty((count, *pixels.shape[1:]), np.uint8)
    for row, start in enumerate(starts):
        window = pixels[start : start + weights.shape[1]]
        total = np.einsum("i,i...->...", weights[row, : len(window)], window)
        result[row] = ((total + (1 << bits - 1)) >> bits).clip(0, 255)
    return result


def _weights(length: int, count: int, kind: Interpolation) -> tuple[list[int], NDArray[np.int32], int]:
    """Each new row's first old row, its fixed-point weights, and their bits after the point."""
    scale = length / count
    support = _RADII[kind] * max(scale, 1)
    centres = scale * (np.arange(count)[:, None] + 0.5)
    starts = np.maximum((centres - support + 0.5).astype(int), 0)
    ends = np.minimum((centres + support + 0.5).astype(int), length)
    rows = starts + np.arange(2 * math.ceil(support) + 1)
    weights = _filter(np.abs((rows - centres + 0.5) * (1 / max(scale, 1))), kind) * (rows < ends)
    weights /= weights.cumsum(axis=1)[:, -1:]  # added in order, as torch does
    largest = weights.max()
    bits = next((bits for bits in range(22) if int(0.5 + largest * (2 << bits)) >= 1 << 15), 22)
    return starts[:, 0].tolist(), (weights * (1 << bits) + np.copysign(0.5, weights)).astype(np.int32), bits


def _filter(x: NDArray[np.float64], kind: Interpolation) -> NDArray[np.float64]:
    if kind == "bilinear":
        values = 1 - x
    elif kind == "bicubic":
        values = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
    else:
        values = np.sinc(x) * np.sinc(x / 3)
    return np.where(x < _RADII[kind], values, 0)
