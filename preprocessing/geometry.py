"""Where a picture lands in the input. Arithmetic only; every pair is (height, width)."""

from collections.abc import Callable
from dataclasses import dataclass

from torchcrate.preprocessing.recipe import Placement, Recipe

Box = tuple[int, int, int, int]  # as in Pillow: left, top, right and bottom


@dataclass(frozen=True)
class Layout:
    """The picture is scaled to `scaled`, and its top left corner is put at `offset` in the input."""

    picture: tuple[int, int]
    scaled: tuple[int, int]
    offset: tuple[int, int]

    @property
    def placement(self) -> Placement:
        scale = (self.scaled[0] / self.picture[0], self.scaled[1] / self.picture[1])
        return Placement(self.picture, scale, (float(self.offset[0]), float(self.offset[1])))

    def visible(self, size: tuple[int, int]) -> Box:
        """The part of the scaled picture that lies in an input of this size."""
        (top, left), (height, width) = self.offset, self.scaled
        return max(-left, 0), max(-top, 0), min(size[1] - left, width), min(size[0] - top, height)


def lay_out(picture: tuple[int, int], recipe: Recipe) -> Layout:
    if recipe.fit == "pad":
        if recipe.short_side:
            return Layout(picture, _by_short_side(picture, recipe.short_side, recipe.size), (0, 0))
        rounded = int if recipe.rounding == "transformers" else round
        return Layout(picture, _within(picture, recipe.size, rounded), (0, 0))
    scaled = _scaled(picture, recipe)
    top, left = (_centred(length, window, recipe) for length, window in zip(scaled, recipe.size, strict=True))
    return Layout(picture, scaled, (top, left))


def _scaled(picture: tuple[int, int], recipe: Recipe) -> tuple[int, int]:
    if recipe.fit == "stretch":
        return recipe.resize
    if recipe.rounding == "timm":
        # timm's ResizeKeepRatio. It divides where `_within` multiplies, so a half can round the other way.
        ratios = picture[0] / recipe.resize[0], picture[1] / recipe.resize[1]
        ratio = max(ratios) if recipe.fit == "letterbox" else min(ratios)
        return max(1, round(picture[0] / ratio)), max(1, round(picture[1] / ratio))
    return (_within if recipe.fit == "letterbox" else _covering)(picture, recipe.resize)


def _covering(picture: tuple[int, int], frame: tuple[int, int]) -> tuple[int, int]:
    """The longer side is rounded down, as in torchvision's Resize."""
    height, width = picture
    if frame[0] * width >= frame[1] * height:
        return frame[0], frame[0] * width // height
    return frame[1] * height // width, frame[1]


def _within(
    picture: tuple[int, int], frame: tuple[int, int], rounded: Callable[[float], int] = round
) -> tuple[int, int]:
    """Ultralytics' LetterBox rounds to the nearest, and transformers down."""
    scale = min(frame[0] / picture[0], frame[1] / picture[1])
    return max(1, rounded(picture[0] * scale)), max(1, rounded(picture[1] * scale))


def _by_short_side(picture: tuple[int, int], most: int, frame: tuple[int, int]) -> tuple[int, int]:
    """Rounded as in transformers' DETR processor, which leaves a picture alone if its shorter side fits."""
    short, long = sorted(picture)
    exact = min(most, frame[0] * short / picture[0], frame[1] * short / picture[1])
    sides = (short, long) if round(exact) == short else (max(1, round(exact)), int(exact * long / short))
    height, width = sides if picture[0] <= picture[1] else sides[::-1]
    return min(height, frame[0]), min(width, frame[1])


def _centred(length: int, window: int, recipe: Recipe) -> int:
    """A side that is too short is padded. torchvision's CenterCrop rounds a half to the even number."""
    # transformers rounds down. Its Pillow processors do so even when they pad.
    if recipe.rounding == "transformers" and (length >= window or recipe.resizer == "pillow"):
        return -((length - window) // 2)
    return -round((length - window) / 2) if length >= window else (window - length) // 2
