"""Checks a request of the Open Inference Protocol, for any transport. It holds a batch or pictures."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchcrate.serving.errors import RequestError
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Batch
from torchcrate.serving.tasks.base import Options

MAX_ROWS = 4096
PICTURE_INPUT = "image"
_LENGTH_BYTES = 4


@dataclass(frozen=True)
class Output:
    name: str
    binary: bool
    classes: int = 0  # how many of the best to name, in place of the tensor
    is_answer: bool = False  # the JSON that /predict gives, rather than a tensor of the model


@dataclass(frozen=True)
class TensorRequest:
    inputs: Batch
    outputs: tuple[Output, ...]
    id: str | None = None

    def __post_init__(self) -> None:
        if not np.isfinite(self.inputs).all():
            raise RequestError(400, "The input holds NaN or infinity, or a number too large for FP32.")


@dataclass(frozen=True)
class PictureRequest:
    pictures: list[bytes]
    outputs: tuple[Output, ...]
    options: Options
    id: str | None = None


def takes_pictures(inputs: Sequence[tuple[object, object]], info: ModelInfo) -> bool:
    """From each input's name and datatype. The model's own input may be called `image` too."""
    if list(inputs) not in ([(info.input.name, "FP32")], [(PICTURE_INPUT, "BYTES")]):
        raise RequestError(
            400,
            f"The model takes one input, named {info.input.name!r}, whose `datatype` must be FP32. "
            f"For picture files, send instead one named {PICTURE_INPUT!r}, of BYTES.",
        )
    return inputs[0][1] == "BYTES"


def answer_name(info: ModelInfo) -> str:
    """An output of the model keeps its name."""
    name = "answer"
    while any(spec.name == name for spec in info.outputs):
        name += "_"
    return name


def output_names(info: ModelInfo, pictures: bool) -> list[str]:
    return [spec.name for spec in info.outputs] + ([answer_name(info)] if pictures else [])


def checked_outputs(
    asked: Iterable[tuple[object, bool, int]], info: ModelInfo, pictures: bool
) -> tuple[Output, ...]:
    """From each one's name, whether it is binary, and its number of classes."""
    names, answer = output_names(info, pictures), answer_name(info)
    flat = [spec.name for spec in info.outputs if len(spec.shape) == 2]
    outputs: dict[str, Output] = {}
    for name, binary, classes in asked:
        if name == answer and not pictures:
            raise RequestError(
                400, f"The output {answer!r} needs pictures. Send the input {PICTURE_INPUT!r}."
            )
        if not isinstance(name, str) or name not in names or name in outputs:
            raise RequestError(
                400, f"Ask for each output at most once. The model's outputs are {', '.join(names)}."
            )
        if classes < 0 or (classes and name not in flat):
            raise RequestError(
                400, "`classification` takes a number from 1 up, on an output of the shape [batch, classes]."
            )
        outputs[name] = Output(name, binary, classes, name == answer)
    return tuple(outputs.values())


def datatype(dtype: str | np.dtype[Any]) -> str:
    """Floats of any precision leave the model as FP32."""
    name = str(dtype)
    return "FP32" if "float" in name else name.upper()


def input_shape(info: ModelInfo) -> list[int]:
    return [-1, *info.recipe.shape]


def checked_shape(shape: list[int], info: ModelInfo) -> list[int]:
    if shape[1:] != input_shape(info)[1:] or shape[0] < 1:
        raise RequestError(400, f"The input's shape is {shape[:8]}, and the model takes {input_shape(info)}.")
    if shape[0] > MAX_ROWS:
        raise RequestError(413, f"A request can hold {MAX_ROWS} rows at most. Send them in several.")
    return shape


def from_binary(binary: memoryview, shape: list[int]) -> Batch:
    if len(binary) != (size := 4 * math.prod(shape)):
        raise RequestError(400, f"FP32 of the shape {shape} takes {size} bytes, and {len(binary)} came.")
    # The JSON before it has any length, and native kernels expect aligned floats.
    return np.require(np.frombuffer(binary, "<f4").reshape(shape), np.float32, ["ALIGNED"])


def picture_count(shape: list[int], most: int) -> int:
    """Triton's clients write a batch of files as [N, 1]."""
    if not shape or shape[0] < 1 or shape[1:] not in ([], [1]):
        raise RequestError(400, f"The shape of {PICTURE_INPUT!r} is {shape[:8]}. Give [N] for N pictures.")
    if shape[0] > most:
        raise RequestError(413, f"A request can hold {most} pictures at most. Send them in several.")
    return shape[0]


def pictures_from_binary(binary: memoryview, count: int) -> list[bytes]:
    pictures: list[bytes] = []
    while len(pictures) < count:
        end = _LENGTH_BYTES + int.from_bytes(binary[:_LENGTH_BYTES], "little")
        if end > len(binary):
            break
        pictures.append(bytes(binary[_LENGTH_BYTES:end]))
        binary = binary[end:]
    if len(pictures) < count or binary:
        raise RequestError(
            400,
            f"The data of {PICTURE_INPUT!r} does not match its shape, [{count}]. "
            "Each file must follow its length, in 4 bytes, little-endian.",
        )
    return pictures
