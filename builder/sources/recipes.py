"""A model's own recipe, and what the user's settings make of it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.preprocessing.recipe import Fit, Interpolation, Recipe

IMAGENET = Recipe((224, 224), (256, 256), "bilinear", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def for_detector(size: tuple[int, int], fit: Fit) -> Recipe:
    """torchvision's detectors normalise inside the model."""
    return Recipe(size, size, "bilinear", (0.0, 0.0, 0.0), (1.0, 1.0, 1.0), fit)


def from_timm(config: Mapping[str, Any]) -> Recipe | None:
    """The recipe in a timm `pretrained_cfg`; None if it holds none for RGB pictures."""
    try:
        _, height, width = config["input_size"]
        share = min(config.get("crop_pct") or 0.875, 1.0)
        red, green, blue = map(float, config["mean"])
        red_std, green_std, blue_std = map(float, config["std"])
        resize = (int(height / share), int(width / share))
    except (KeyError, TypeError, ValueError):
        return None
    if (interpolation := config.get("interpolation", "bicubic")) not in get_args(Interpolation):
        return None
    fits: dict[str, Fit] = {"squash": "stretch", "border": "pad"}
    fit = fits.get(config.get("crop_mode", "center"), "crop")
    if fit == "pad":
        progress.warn(
            "timm's crop_mode 'border' is only approximated by FIT=pad: timm centres the picture on the mean "
            "colour, and pad fills the right or bottom with black. Check the accuracy with VALIDATE."
        )
    return Recipe(
        (height, width), resize, interpolation, (red, green, blue), (red_std, green_std, blue_std), fit
    )


def scaled(recipe: Recipe, size: tuple[int, int]) -> Recipe:
    """The same share of the picture, at another size."""
    height, width = (round(size[axis] * recipe.resize[axis] / recipe.size[axis]) for axis in (0, 1))
    return replace(recipe, size=size, resize=(height, width))


def overridden(own: Recipe, settings: ModelSettings) -> Recipe:
    recipe = scaled(own, settings.image_size or own.size)
    fit = settings.fit or recipe.fit
    if settings.resize and fit == "pad" and settings.resize != recipe.size:
        raise InputError(
            f"RESIZE={size_text(settings.resize)} has no effect: FIT={fit} scales straight to IMAGE_SIZE.",
            "Set IMAGE_SIZE instead, or add FIT=crop.",
        )
    check_resize(settings, recipe.size)
    keeps_margin = fit == "crop" or fit == recipe.fit == "stretch"
    return Recipe(
        size=recipe.size,
        resize=settings.resize or (recipe.resize if keeps_margin else recipe.size),
        interpolation=settings.interpolation or recipe.interpolation,
        mean=settings.mean or recipe.mean,
        std=settings.std or recipe.std,
        fit=fit,
    )


def check_resize(settings: ModelSettings, size: tuple[int, int]) -> None:
    if settings.resize and (settings.resize[0] < size[0] or settings.resize[1] < size[1]):
        raise InputError(
            f"RESIZE={size_text(settings.resize)} is smaller than the crop, IMAGE_SIZE={size_text(size)}.",
            f"Use RESIZE={size_text(size)} or more, or a smaller IMAGE_SIZE.",
        )


def assumption(recipe: Recipe, settings: ModelSettings) -> str | None:
    """A note on the parts of a recipe that neither the weights nor the user gave."""
    parts = {
        "IMAGE_SIZE": (settings.image_size, size_text(recipe.size)),
        "RESIZE": (settings.resize, size_text(recipe.resize)),
        "FIT": (settings.fit, recipe.fit),
        "INTERPOLATION": (settings.interpolation, recipe.interpolation),
        "MEAN": (settings.mean, ",".join(f"{value:g}" for value in recipe.mean)),
        "STD": (settings.std, ",".join(f"{value:g}" for value in recipe.std)),
    }
    if recipe.fit == "crop":
        del parts["FIT"]
    elif recipe.resize == recipe.size:
        del parts["RESIZE"]
    assumed = " ".join(f"{name}={text}" for name, (given, text) in parts.items() if given is None)
    return (
        f"The recipe is assumed: {assumed}. Set whatever your training did differently." if assumed else None
    )
