"""Settings that decide what is in the model folder."""

import math
import re
from typing import Annotated, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from torchcrate.builder.settings.fields import (
    PREFIXED,
    Channels,
    ExistingFile,
    ExistingFolder,
    Group,
    JsonObject,
    Line,
    Share,
    Size,
    Switch,
    choice,
    whole,
)
from torchcrate.preprocessing import recipe
from torchcrate.preprocessing.recipe import Fit, Interpolation, Resizer
from torchcrate.serving import runtimes, tasks
from torchcrate.serving.folder import Precision, Target

MAX_BATCH_SIZE = 1024
MIN_AGREEMENT = 0.95


def _positive(values: tuple[float, float, float]) -> tuple[float, float, float]:
    if min(values) < 1e-6:
        raise ValueError("Give numbers above zero, such as 0.229,0.224,0.225: each divides a channel.")
    return values


def _on_pixel_scale(values: tuple[float, float, float], others: ValidationInfo) -> tuple[float, float, float]:
    largest = max(map(abs, values))
    if largest > 255:
        raise ValueError("Pixels run from 0 to 1, or to 255 with PIXEL_SCALE=255. Give MEAN on that scale.")
    if largest > 1 and others.data.get("pixel_scale", 255) != 255:  # it is absent if it was refused itself
        raise ValueError(
            "Pixels run from 0 to 1 here. If yours run to 255, add PIXEL_SCALE=255 and give STD on that "
            "scale too (STD=1 if training did not divide). For BGR pictures, add CHANNELS=bgr."
        )
    return values


def _colour(value: object) -> tuple[int, int, int]:
    parts = value if isinstance(value, tuple | list) else re.split(r"[,;\s]+", str(value).strip("[]() "))
    levels = [int(text) if re.fullmatch("[0-9]{1,3}", text) else 256 for text in map(str, parts)]
    if len(levels) not in (1, 3) or max(levels) > 255:
        raise ValueError("Give one whole number from 0 to 255, or three for red, green and blue.")
    red, green, blue = levels * (3 // len(levels))
    return red, green, blue


def _level(value: object) -> float:
    try:
        level = float(str(value))
    except ValueError:
        level = 0
    if not 1e-6 <= level < math.inf:
        raise ValueError("Give a number above zero, such as 4095 for a 12-bit camera.")
    return level


class ModelSettings(Group):
    model: Line | None = Field(
        None,
        description="A torchvision name, timm:NAME, hf:OWNER/REPO, file.py:factory, package.module:factory, "
        "a save_pretrained folder, or a TorchScript, Ultralytics or pickled model file.",
    )
    name: Line | None = Field(
        None, description="The model's name in file and image names.", json_schema_extra=PREFIXED
    )
    image_size: Size | None = Field(None, description="224 or HxW; by default the weights' crop.")
    batch_size: Annotated[int, whole(1, MAX_BATCH_SIZE)] = Field(
        1, description="The batch that is verified, and the largest that the server forms."
    )
    weights: Line | None = Field(
        None, description="A torchvision weights name, hf:OWNER/REPO[@REVISION], or none for random weights."
    )
    checkpoint: ExistingFile | None = Field(None, description="Your own weights.")
    checkpoint_key: Line | None = Field(
        None, description="Which weights to take from a checkpoint that holds several, such as model_ema."
    )
    allow_pickle: Switch = Field(False, description="Let a checkpoint that you trust run code as it loads.")
    ignore_weights: Line | None = Field(
        None,
        description="Weights in the checkpoint that the model need not take, as keys or globs with commas.",
        json_schema_extra=PREFIXED,
    )
    trust_remote_code: Switch = Field(
        False,
        description="Let a Hugging Face repository that you trust run its code.",
        json_schema_extra=PREFIXED,
    )
    labels: ExistingFile | None = Field(
        None, description="Class names, as text, CSV, JSON, YAML or a label map."
    )
    model_args: JsonObject | None = Field(None, description="The factory's arguments, as JSON.")
    forward_args: JsonObject | None = Field(
        None, description="Constant keyword arguments for the model's forward, as JSON."
    )
    task: Annotated[str, choice(*tasks.TASKS, **tasks.ALIASES)] | None = Field(
        None,
        description=f"One of {', '.join(tasks.TASKS)}; by default judged from the outputs.",
    )
    fit: Annotated[Fit, choice(*get_args(Fit))] | None = Field(
        None, description="How a picture is made to fit IMAGE_SIZE: crop, stretch, pad or letterbox."
    )
    pad_color: Annotated[tuple[int, int, int], BeforeValidator(_colour)] | None = Field(
        None,
        description="The fill for pad and letterbox: red, green and blue from 0 to 255.",
        json_schema_extra=PREFIXED,
    )
    resize: Size | None = Field(None, description="The short side before the centre crop.")
    channels: Annotated[recipe.Channels, choice(*get_args(recipe.Channels), gray="grey")] | None = Field(
        None, description="rgb, bgr or grey. MEAN and STD are in that order.", json_schema_extra=PREFIXED
    )
    pixel_scale: Annotated[int, choice("1", "255")] | None = Field(
        None, description="What white becomes before MEAN and STD: 1 or 255.", json_schema_extra=PREFIXED
    )
    white_level: Annotated[float, BeforeValidator(_level)] | None = Field(
        None,
        description="The stored value that is white in a picture deeper than 8 bits, such as 4095.",
        json_schema_extra=PREFIXED,
    )
    mean: Annotated[Channels, AfterValidator(_on_pixel_scale)] | None = Field(
        None, description="Subtracted from each channel, on PIXEL_SCALE's scale."
    )
    std: Annotated[Channels, AfterValidator(_positive)] | None = Field(
        None, description="Divides each channel."
    )
    interpolation: Annotated[Interpolation, choice("nearest", "bilinear", "bicubic", "lanczos")] | None = (
        Field(None, description="The resize filter.")
    )
    resizer: Annotated[Resizer, choice(*get_args(Resizer))] | None = Field(
        None,
        description="The library that resized in training: pillow, torchvision (tensors) or opencv.",
        json_schema_extra=PREFIXED,
    )
    sample_image: ExistingFile | None = Field(None, description="The picture behind the proof.")
    hooks: ExistingFile | None = Field(
        None, description="A Python file with preprocess, postprocess or both.", json_schema_extra=PREFIXED
    )
    requirements: ExistingFile | None = Field(
        None, description="A pip requirements file with packages for the image.", json_schema_extra=PREFIXED
    )
    method: Annotated[str, choice("auto", "script", "trace")] = Field(
        "auto", description="script or trace; auto tries them in that order."
    )
    precision: Annotated[Precision, choice(*get_args(Precision))] = Field(
        "fp32", description="fp32, fp16, bf16, or int8 with CALIBRATE."
    )
    calibrate: ExistingFolder | None = Field(
        None, description="A folder of pictures, to make and check an int8 file.", json_schema_extra=PREFIXED
    )
    min_agreement: Share = Field(
        MIN_AGREEMENT,
        description="The share of confident held-out pictures that must keep their best class in int8.",
        json_schema_extra=PREFIXED,
    )
    device: Annotated[Target, choice("gpu", "cpu", cuda="gpu")] = Field("gpu", description="gpu or cpu.")
    format: Annotated[str, choice(*runtimes.formats())] = Field(
        runtimes.formats()[0], description=f"One of {', '.join(runtimes.formats())}."
    )
    runtime: Annotated[str, choice(*runtimes.RUNTIMES)] | None = Field(
        None,
        description=f"One of {', '.join(runtimes.RUNTIMES)}; by default the format's usual one.",
        json_schema_extra=PREFIXED,
    )
