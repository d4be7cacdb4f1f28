"""The bodies of the Open Inference Protocol, with its binary-tensor and classification extensions."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import orjson

from torchcrate.serving import tasks
from torchcrate.serving.errors import RequestError
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.server import memory
from torchcrate.serving.server import tensor_requests as core
from torchcrate.serving.server.tensor_requests import Output, TensorRequest

_Kind = TypeVar("_Kind")
_KIND_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    bool: "true or false",
    int: "a whole number",
}


def json_length(header: str | None, body: bytes) -> int:
    """`header` is Inference-Header-Content-Length. Without it the whole body is JSON."""
    if header is None:
        return len(body)
    if not (header.isascii() and header.isdigit() and len(header) < 19 and int(header) <= len(body)):
        raise _bad(f"Inference-Header-Content-Length is {header[:40]!r}, and the body has {len(body)} bytes.")
    return int(header)


def parse(body: bytes, header: str | None, info: ModelInfo) -> TensorRequest:
    length = json_length(header, body)
    binary = memoryview(body)[length:]
    if header is not None and length == 0:
        shape = [max(1, len(binary) // memory.input_bytes(info.recipe.shape)), *core.input_shape(info)[1:]]
        outputs = tuple(Output(spec.name, binary=True) for spec in info.outputs)
        return TensorRequest(core.from_binary(binary, core.checked_shape(shape, info)), outputs)
    try:
        request = _typed(orjson.loads(memoryview(body)[:length]), dict, "The request")
    except orjson.JSONDecodeError as error:
        raise _bad(f"The request is not JSON: {error}. Pictures go to /predict.") from None
    identifier = None if request.get("id") is None else _typed(request["id"], str, "`id`")
    outputs = _outputs(request, info)
    return TensorRequest(_input(request, binary, info), outputs, identifier)


def encode(
    inference: TensorRequest, rows: Sequence[Row], info: ModelInfo, name: str
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if tensors follow that."""
    described, tails = [], []
    for output in inference.outputs:
        array = core.stacked([row[output.name] for row in rows])
        kind = core.datatype(array.dtype)
        item: dict[str, Any] = {"name": output.name, "datatype": kind, "shape": array.shape}
        if output.classes:
            task = tasks.named(info.task)
            labels = info.labels if task.has_scores and not task.has_background else None
            texts = [text for row in array for text in core.best(row.ravel(), output.classes, labels)]
            item.update(datatype="BYTES", shape=[len(rows), len(texts) // len(rows)], data=texts)
            tail = b"".join(len(data).to_bytes(4, "little") + data for data in map(str.encode, texts))
        elif output.binary:
            tail = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
        elif np.isfinite(array).all():
            item["data"] = array.ravel()
        else:
            raise RequestError(
                500, f"The output {output.name!r} holds NaN or infinity, which JSON cannot carry."
            )
        if output.binary:
            item.pop("data", None)
            item["parameters"] = {"binary_data_size": len(tail)}
            tails.append(tail)
        described.append(item)
    echo = {} if inference.id is None else {"id": inference.id}
    response = {"model_name": name, "model_version": "1", **echo, "outputs": described}
    head = orjson.dumps(response, option=orjson.OPT_SERIALIZE_NUMPY)
    return b"".join([head, *tails]), len(head) if tails else None


def _input(request: dict[str, Any], binary: memoryview, info: ModelInfo) -> Batch:
    inputs = _typed(request.get("inputs"), list, "`inputs`")
    if len(inputs) != 1 or _typed(inputs[0], dict, "An input").get("name") != info.input.name:
        raise _bad(f"The model takes one input, named {info.input.name!r}.")
    tensor = inputs[0]
    if tensor.get("datatype") != "FP32":
        raise _bad("The input's `datatype` must be FP32.")
    sides = _typed(tensor.get("shape"), list, "The input's `shape`")
    shape = core.checked_shape([_typed(side, int, "Each side in `shape`") for side in sides], info)
    size = _parameter(tensor, "binary_data_size", int)
    if (size or 0) != len(binary):
        raise _bad(f"`binary_data_size` is {size or 0}, and {len(binary)} bytes follow the JSON.")
    if size is None:
        return _from_json(_typed(tensor.get("data"), list, "The input's `data`"), shape)
    if tensor.get("data"):
        raise _bad("The input has both `data` and `binary_data_size`. Give one.")
    return core.from_binary(binary, shape)


def _from_json(data: list[Any], shape: list[int]) -> Batch:
    # Flattened here: left to guess, NumPy would widen every item to the longest string among them.
    while (kinds := set(map(type, data))) == {list} and len(set(map(len, data))) == 1:
        data = [item for inner in data for item in inner]
    if not kinds <= {int, float}:
        raise _bad("The input's `data` must hold only numbers, flat or evenly nested.")
    if len(data) != math.prod(shape):
        raise _bad(f"The shape {shape} takes {math.prod(shape)} numbers, and `data` has {len(data)}.")
    with np.errstate(over="ignore"):
        return np.array(data, np.float32).reshape(shape)


def _outputs(request: dict[str, Any], info: ModelInfo) -> tuple[Output, ...]:
    names = [spec.name for spec in info.outputs]
    all_binary = bool(_parameter(request, "binary_data_output", bool))
    outputs: dict[str, Output] = {}
    for item in _typed(request.get("outputs") or [{"name": name} for name in names], list, "`outputs`"):
        name = _typed(item, dict, "An output").get("name")
        if name not in names or name in outputs:
            raise _bad(f"Ask for each output at most once. The model's outputs are {', '.join(names)}.")
        binary, classes = _parameter(item, "binary_data", bool), _parameter(item, "classification", int) or 0
        if classes < 0 or (classes and len(info.outputs[names.index(name)].shape) != 2):
            raise _bad(
                "`classification` takes a number from 1 up, on an output of the shape [batch, classes]."
            )
        outputs[name] = Output(name, all_binary if binary is None else binary, classes)
    return tuple(outputs.values())


def _parameter(holder: dict[str, Any], name: str, kind: type[_Kind]) -> _Kind | None:
    parameters = _typed(holder.get("parameters") or {}, dict, "`parameters`")
    if "shared_memory_region" in parameters:
        raise _bad("Shared memory is not supported. Send tensors in the body.")
    return None if parameters.get(name) is None else _typed(parameters[name], kind, f"`{name}`")


def _typed(value: object, kind: type[_Kind], what: str) -> _Kind:
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise _bad(f"{what} must be {_KIND_NAMES[kind]}.")
    return value


def _bad(message: str) -> RequestError:
    return RequestError(400, message)
