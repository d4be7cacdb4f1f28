"""The recipe that gives the same input as a transformers image processor."""

import io
import math
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from torchcrate.builder.errors import InputError
from torchcrate.builder.sources.from_transformers.library import pixel_values
from torchcrate.preprocessing.pipeline import prepare
from torchcrate.preprocessing.recipe import Interpolation, Recipe

# By Pillow's numbers for its filters.
_FILTERS: dict[int, Interpolation] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CONVNEXT_STRETCHES_FROM = 384
_TRIAL_SHAPES = ((301, 452), (517, 233), (97, 97))
# A processor that resizes floats does not round after each of its two passes.
_MOST_LEVELS = 1.5


class _UnmatchedError(Exception):
    """Says what the processor does that no recipe can."""


def recipe_of(processor: Any, title: str, takes_padding: bool) -> Recipe:
    """Reads the processor's settings, then tries the result: a subclass may do anything with them."""
    try:
        recipe = _with_geometry(_for_pixels(processor), processor, takes_padding)
        _try_out(recipe, processor)
    except _UnmatchedError as error:
        raise InputError(
            f"torchcrate cannot prepare pictures as the {type(processor).__name__} of {title} does: {error}.",
            "If the model is also right with pictures of one size, save it with a processor that gives them.",
        ) from None
    return recipe


def _for_pixels(processor: Any) -> Recipe:
    if (interpolation := _FILTERS.get(getattr(processor, "resample", 2))) is None:
        raise _UnmatchedError(f"it resizes with the filter {processor.resample!r}")
    white = 255 * processor.rescale_factor if getattr(processor, "do_rescale", False) else 255
    pixel_scale = 255 if white == 255 else 1
    factor = 1 if math.isclose(white, pixel_scale) else pixel_scale / white
    given = (
        (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", False) else (0, 1)
    )
    mean, std = (tuple((factor * np.broadcast_to(np.array(each, float), 3)).tolist()) for each in given)
    if getattr(processor, "include_top", False):  # EfficientNet's divides a second time
        std = tuple((np.array(std) * processor.image_std).tolist())
    return Recipe(
        (0, 0),
        (0, 0),
        interpolation,
        mean,
        std,
        channels="bgr" if getattr(processor, "do_flip_channel_order", False) else "rgb",
        pixel_scale=pixel_scale,
        resizer="torchvision" if getattr(processor, "backend", None) == "torchvision" else "pillow",
        rounding="transformers",
    )


def _with_geometry(recipe: Recipe, processor: Any, takes_padding: bool) -> Recipe:
    if not getattr(processor, "do_resize", False):
        raise _UnmatchedError("it does not resize, and an exported model has one input size")
    size = _stated(processor.size)
    crop = _stated(processor.crop_size) if getattr(processor, "do_center_crop", False) else None
    window = (crop["height"], crop["width"]) if crop else None
    padded = _stated(getattr(processor, "pad_size", None)) if getattr(processor, "do_pad", False) else None
    if padded and size == {f"max_{side}": length for side, length in padded.items()} and not window:
        frame = (padded["height"], padded["width"])
        return replace(recipe, size=frame, resize=frame, fit="pad", pad_color=None)
    if padded and padded != size:
        raise _UnmatchedError(f"it pads to {padded}, and its postprocessing does not take the padding off")
    if size.keys() == {"height", "width"}:
        frame = (size["height"], size["width"])
        return replace(recipe, size=window or frame, resize=frame, fit="stretch")
    side = size.get("shortest_edge", 0)
    if size.keys() == {"shortest_edge"} and type(processor).__name__.startswith("ConvNext"):
        if side >= _CONVNEXT_STRETCHES_FROM:
            return replace(recipe, size=(side, side), resize=(side, side), fit="stretch")
        return replace(recipe, size=(side, side), resize=(int(side / processor.crop_pct),) * 2)
    if size.keys() == {"shortest_edge"} and window:
        return replace(recipe, size=window, resize=(side, side))
    if size.keys() == {"shortest_edge", "longest_edge"} and takes_padding:
        frame = (size["longest_edge"], size["longest_edge"])
        return replace(recipe, size=frame, resize=frame, fit="pad", pad_color=None, short_side=side)
    raise _UnmatchedError(f"its size, {size}, keeps each picture's shape, and an exported model has one")


def _stated(size: Any) -> dict[str, int]:
    return {name: value for name, value in dict(size or {}).items() if value}


def _try_out(recipe: Recipe, processor: Any) -> None:
    level = recipe.pixel_scale / 255 / np.reshape(recipe.std, (3, 1, 1))
    random = np.random.default_rng(0)
    for height, width in _TRIAL_SHAPES:
        # Mid tones, so that no filter's overshoot is clipped.
        picture = Image.fromarray(random.integers(64, 192, (height, width, 3), np.uint8))
        picture.save(data := io.BytesIO(), "BMP")
        ours, theirs = prepare(data.getvalue(), recipe).array, pixel_values(processor, picture, recipe)
        if ours.shape != theirs.shape:
            raise _UnmatchedError(f"a {width}x{height} picture becomes {theirs.shape}, not {ours.shape}")
        if not (gap := np.abs((ours - theirs) / level).max()) <= _MOST_LEVELS:
            raise _UnmatchedError(f"it has a step of its own, which moves pixels by up to {gap:.0f} levels")
