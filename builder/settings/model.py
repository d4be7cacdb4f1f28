"""Settings that decide what is in the model folder."""

from typing import Annotated

from pydantic import Field

from torchcrate.builder.settings.fields import (
    PREFIXED,
    Channels,
    ExistingFile,
    Group,
    JsonObject,
    Line,
    Size,
    choice,
    whole,
)
from torchcrate.preprocessing.recipe import Interpolation
from torchcrate.serving.folder import Precision, Target

MAX_BATCH_SIZE = 1024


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
    labels: ExistingFile | None = Field(None, description="Class names, as text, CSV or JSON.")
    model_args: JsonObject | None = Field(None, description="The factory's arguments, as JSON.")
    resize: Size | None = Field(None, description="The short side before the centre crop.")
    mean: Channels | None = Field(None, description="Subtracted from each channel, on a scale of 0 to 1.")
    std: Channels | None = Field(None, description="Divides each channel.")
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
    format: Annotated[str, choice("torchscript", "export", "onnx")] = Field(
        "torchscript", description="torchscript, export (.pt2) or onnx."
    )
