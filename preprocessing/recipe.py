"""How a picture becomes a model's input. Plain data: imports neither Pillow nor NumPy."""

from dataclasses import dataclass
from typing import Any, Literal, Self

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Fit = Literal["crop", "stretch", "pad", "letterbox"]
Channels = Literal["rgb", "bgr", "grey"]
Resizer = Literal["pillow", "torchvision", "opencv"]
Rounding = Literal["torchvision", "timm", "transformers"]


@dataclass(frozen=True)
class Recipe:
    """Resize, fit to `size`, scale to 0..`pixel_scale`, then normalise. Sizes are (height, width).

    `crop` keeps the aspect ratio, scales the picture until it covers `resize` and cuts `size` from the
    centre; a square `resize` is torchvision's "short side". `stretch` scales straight to `resize` and cuts
    likewise. `pad` scales the whole picture into `size` and fills the right or bottom with `pad_color`.
    `letterbox` scales the whole picture into `resize`, which is usually `size`, and centres it on that color.
    """

    size: tuple[int, int]
    resize: tuple[int, int]
    interpolation: Interpolation
    mean: tuple[float, ...]  # one value a channel, in the order of `channels`
    std: tuple[float, ...]
    fit: Fit = "crop"
    channels: Channels = "rgb"
    pixel_scale: int = 1  # what white becomes before `mean` and `std`: 1 or 255
    # Red, green and blue in 0..255, whatever `channels` is. None fills with zeros after normalising.
    pad_color: tuple[int, int, int] | None = (0, 0, 0)
    resizer: Resizer = "pillow"
    white_level: float | None = None  # the stored value that is white in a picture deeper than 8 bits
    rounding: Rounding = "torchvision"  # whose arithmetic gives the scaled size and the centre
    short_side: int | None = None  # `pad` scales the picture's shorter side to no more than this

    @property
    def shape(self) -> tuple[int, int, int]:
        """One input's (channels, height, width)."""
        return (1 if self.channels == "grey" else 3, *self.size)

    @property
    def requires(self) -> tuple[str, ...]:
        """The packages that this recipe needs besides Pillow and NumPy."""
        return ("opencv-python-headless",) if self.resizer == "opencv" else ()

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
