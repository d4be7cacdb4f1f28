"""The largest pictures that are decoded. Imports no Pillow."""

from dataclasses import dataclass

from torchcrate.preprocessing.errors import LimitError


@dataclass(frozen=True)
class Limits:
    pixels: int = 51_000_000  # a phone's "50 megapixels" are 8160 × 6144
    aspect_ratio: int = 100

    def check(self, width: int, height: int) -> None:
        if width * height > self.pixels:
            raise LimitError(
                f"The picture has {width}x{height} pixels, and the limit is {self.pixels:,}. Scale it down."
            )
        if max(width, height) > self.aspect_ratio * min(width, height):
            raise LimitError(
                f"The picture is {width}x{height}, and the limit on the aspect ratio is "
                f"{self.aspect_ratio}:1. Crop it."
            )


DEFAULT_LIMITS = Limits()
