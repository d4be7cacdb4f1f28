"""How a picture becomes a model's input. Plain data: imports neither Pillow nor NumPy."""

from dataclasses import dataclass
from typing import Any, Literal, Self

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Fit = Literal["crop", "stretch", "pad"]


@dataclass(frozen=True)
class Recipe:
    """Resize, fit to `size`, scale to 0..1, then normalise. Sizes are (height, width).

    `crop` keeps the aspect ratio, scales the picture until it covers `resize` and cuts `size` from the
    centre; a square `resize` is torchvision's "short side". `stretch` scales straight to `resize` and cuts
    likewise. `pad` scales the whole picture into `size` and fills the right or bottom with black.
    """

    size: tuple[int, int]
    resize: tuple[int, int]
    interpolation: Interpolation
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    fit: Fit = "crop"

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in data.items()}
        return cls(**fields)


@dataclass(frozen=True)
class Placement:
    """Where the upright picture lies in the input: input = picture * scale + offset, as (y, x)."""

    picture_size: tuple[int, int]
    scale: tuple[float, float]
    offset: tuple[float, float]
