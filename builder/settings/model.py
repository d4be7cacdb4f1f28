"""Settings that decide what is in the model folder."""

from typing import Annotated

from pydantic import AfterValidator, Field

from torchcrate.builder.settings.fields import (
    PREFIXED,
    Channels,
    ExistingFile,
    Group,
    JsonObject,
    Line,
    Size,
    Switch,
    choice,
    whole,
)
from torchcrate.preprocessing.recipe import Fit, Interpolation
from torchcrate.serving import runtimes, tasks
from torchcrate.serving.folder import Precision, Target

MAX_BATCH_SIZE = 1024


def _positive(values: tuple[float, float, float]) -> tuple[float, float, float]:
    if min(values) < 1e-6:
        raise ValueError("Give numbers above zero, such as 0.229,0.224,0.225: each divides a channel.")
    return values


def _unit_scale(values: tuple[float, float, float]) -> tuple[float, float, float]:
    if max(map(abs, values)) > 1:
        scaled = ",".join(f"{value / 255:.4g}" for value in values)
        raise ValueError(
            f"Pixels run from 0 to 1 here. If yours run to 255, divide MEAN and STD by 255: MEAN={scaled}."
        )
    return values


class ModelSettings(Group):
    model: Line | None = Field(
        None,
        description="A torchvision name, timm:NAME, file.py:factory, package.module:factory, "
        "or a TorchScript file.",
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
    labels: ExistingFile | None = Field(None, description="Class names, as text, CSV or JSON.")
    model_args: JsonObject | None = Field(None, description="The factory's arguments, as JSON.")
    forward_args: JsonObject | None = Field(
        None, description="Constant keyword arguments for the model's forward, as JSON."
    )
    task: Annotated[str, choice(*tasks.TASKS, **tasks.ALIASES)] | None = Field(
        None,
        description=f"One of {', '.join(tasks.TASKS)}; by default judged from the outputs.",
    )
    fit: Annotated[Fit, choice("crop", "stretch", "pad")] | None = Field(
        None, description="How a picture is made to fit IMAGE_SIZE: crop, stretch or pad."
    )
    resize: Size | None = Field(None, description="The short side before the centre crop.")
    mean: Annotated[Channels, AfterValidator(_unit_scale)] | None = Field(
        None, description="Subtracted from each channel, on a scale of 0 to 1."
    )
    std: Annotated[Channels, AfterValidator(_positive)] | None = Field(
        None, description="Divides each channel."
    )
    interpolation: Annotated[Interpolation, choice("nearest", "bilinear", "bicubic", "lanczos")] | None = (
        Field(None, description="The resize filter.")
    )
    sample_image: ExistingFile | None = Field(None, description="The picture behind the proof.")
    method: Annotated[str, choice("auto", "script", "trace")] = Field(
        "auto", description="script or trace; auto tries them in that order."
    )
    precision: Annotated[Precision, choice("fp32", "fp16", "bf16")] = Field(
        "fp32", description="fp32, fp16 or bf16."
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
