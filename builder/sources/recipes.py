"""A model's own recipe, and what the user's settings make of it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

from torchcrate.builder import installed
from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.preprocessing.recipe import Fit, Interpolation, Recipe

IMAGENET = Recipe((224, 224), (256, 256), "bilinear", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_ORDERS = {"rgb": "red first", "bgr": "blue first", "grey": "with one value each"}


def for_detector(size: tuple[int, int], fit: Fit) -> Recipe:
    """torchvision's detectors normalise inside the model."""
    return Recipe(size, size, "bilinear", (0.0, 0.0, 0.0), (1.0, 1.0, 1.0), fit)


def from_timm(config: Mapping[str, Any]) -> Recipe | None:
    """The recipe in a timm `pretrained_cfg`; None if it holds none for RGB or grey pictures."""
    try:
        count, height, width = config["input_size"]
        share = config.get("crop_pct") or 0.875  # above 1, the picture gets a black border
        mean, std = (tuple(map(float, config[key])) for key in ("mean", "std"))
        resize = (int(height / share), int(width / share))
    except (KeyError, TypeError, ValueError):
        return None
    if (interpolation := config.get("interpolation", "bicubic")) not in get_args(Interpolation):
        return None
    if not len(mean) == len(std) == 3 and not len(mean) == len(std) == count == 1:
        return None
    recipe = Recipe((height, width), resize, interpolation, mean, std, channels="rgb" if mean[1:] else "grey")
    if (mode := config.get("crop_mode")) == "squash":
        return replace(recipe, fit="stretch")
    if mode == "border":
        red, green, blue = (round(255 * value) for value in mean * (3 // len(mean)))
        return replace(recipe, fit="letterbox", pad_color=(red, green, blue), rounding="timm")
    # timm leaves a square to torchvision's Resize.
    return recipe if resize[0] == resize[1] else replace(recipe, rounding="timm")


def scaled(recipe: Recipe, size: tuple[int, int]) -> Recipe:
    """The same share of the picture, at another size."""
    height, width = (round(size[axis] * recipe.resize[axis] / recipe.size[axis]) for axis in (0, 1))
    return replace(recipe, size=size, resize=(height, width))


def overridden(own: Recipe, settings: ModelSettings) -> Recipe:
    recipe = scaled(own, settings.image_size or own.size)
    fit = settings.fit or recipe.fit
    keeps_margin = fit == "crop" or fit == recipe.fit != "pad"
    takes_resize = fit in ("crop", "stretch") or (keeps_margin and own.resize != own.size)
    if settings.resize and settings.resize != recipe.size and not takes_resize:
        raise InputError(
            f"RESIZE={size_text(settings.resize)} has no effect: FIT={fit} scales straight to IMAGE_SIZE.",
            "Set IMAGE_SIZE instead, or add FIT=crop.",
        )
    if settings.pad_color and fit not in ("pad", "letterbox"):
        raise InputError(
            f"PAD_COLOR has no effect: FIT={fit} leaves nothing to fill.",
            "Add FIT=letterbox or FIT=pad, or leave PAD_COLOR out.",
        )
    check_resize(settings, recipe.size)
    recipe = replace(
        recipe,
        resize=settings.resize or (recipe.resize if keeps_margin else recipe.size),
        interpolation=settings.interpolation or recipe.interpolation,
        mean=_for_channels("mean", own, settings),
        std=_for_channels("std", own, settings),
        fit=fit,
        channels=settings.channels or recipe.channels,
        pixel_scale=settings.pixel_scale or recipe.pixel_scale,
        pad_color=settings.pad_color or recipe.pad_color,
        resizer=settings.resizer or recipe.resizer,
        white_level=settings.white_level or recipe.white_level,
    )
    for package in recipe.requires:
        if installed.version_of(package) is None:
            raise InputError(
                f"RESIZER={recipe.resizer} needs {package}, which is not installed.",
                f"Install it with `pip install {package}`.",
            )
    return recipe


def _for_channels(field: str, own: Recipe, settings: ModelSettings) -> tuple[float, ...]:
    """MEAN or STD. The source's own values are not converted: only the user knows what training did."""
    name, channels = field.upper(), settings.channels or own.channels
    values: tuple[float, ...] = getattr(settings, field) or getattr(own, field)
    is_uniform = len(set(values)) == 1
    if getattr(settings, field) is None:
        unset = f"{name} is not set. Its default, {_numbers(values)}, is for"
        if channels != own.channels and not is_uniform:
            raise InputError(
                f"CHANNELS={channels} is set, and {unset} {own.channels}.",
                f"Give MEAN and STD as training did, {_ORDERS[channels]}.",
            )
        if settings.pixel_scale not in (None, own.pixel_scale) and set(values) not in ({0}, {1}):
            raise InputError(
                f"PIXEL_SCALE={settings.pixel_scale} is set, and {unset} pixels up to {own.pixel_scale}.",
                "Give MEAN and STD as training did, or MEAN=0 STD=1 if it did not normalise.",
            )
    elif channels == "grey" and not is_uniform:
        raise InputError(
            f"{name}={_numbers(values)} has three values, and CHANNELS=grey has one channel.",
            "Give one value. If the model takes a grey picture in three channels, leave CHANNELS out.",
        )
    return values[:1] * (1 if channels == "grey" else 3) if is_uniform else values


def scale_warning(recipe: Recipe) -> str | None:
    """For a MEAN or STD that looks made for the other PIXEL_SCALE. Training may really have used it."""
    if recipe.pixel_scale == 1 and min(recipe.std) > 4:
        return (
            f"STD={_numbers(recipe.std)} looks made for pixels that run to 255, and these run to 1. If so, "
            "add PIXEL_SCALE=255 and give MEAN on that scale too."
        )
    if recipe.pixel_scale == 255 and (0 < max(recipe.mean) < 1 or max(recipe.std) < 1):
        return (
            f"MEAN={_numbers(recipe.mean)} or STD={_numbers(recipe.std)} looks made for pixels that run to "
            "1, and with PIXEL_SCALE=255 they run to 255. Give both on one scale."
        )
    return None


def _numbers(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:g}" for value in values)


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
        "MEAN": (settings.mean, _numbers(recipe.mean)),
        "STD": (settings.std, _numbers(recipe.std)),
    }
    if recipe.fit == "crop":
        del parts["FIT"]
    elif recipe.resize == recipe.size:
        del parts["RESIZE"]
    assumed = " ".join(f"{name}={text}" for name, (given, text) in parts.items() if given is None)
    return (
        f"The recipe is assumed: {assumed}. Set whatever your training did differently." if assumed else None
    )
