"""The bodies of the Open Inference Protocol, with its binary-tensor and classification extensions."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import orjson

from torchcrate.serving.errors import RequestError
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.server import memory
from torchcrate.serving.server import tensor_requests as core
from torchcrate.serving.server.http import base64_text
from torchcrate.serving.server.options import options_in
from torchcrate.serving.server.tensor_requests import Output, PictureRequest, TensorRequest
from torchcrate.serving.server.v2_answers import Tensor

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


def parse(
    body: bytes, header: str | None, info: ModelInfo, most_pictures: int = core.MAX_ROWS
) -> TensorRequest | PictureRequest:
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
    inputs = [_typed(item, dict, "An input") for item in _typed(request.get("inputs"), list, "`inputs`")]
    has_pictures = core.takes_pictures([(item.get("name"), item.get("datatype")) for item in inputs], info)
    outputs = _outputs(request, info, has_pictures)
    sides = _typed(inputs[0].get("shape"), list, "The input's `shape`")
    shape = [_typed(side, int, "Each side in `shape`") for side in sides]
    if has_pictures:
        count = core.picture_count(shape, most_pictures)
        data = _json_data(inputs[0], binary)
        pictures = core.pictures_from_binary(binary, count) if data is None else _from_base64(data, count)
        return PictureRequest(pictures, outputs, options_in(_parameters(request)), identifier)
    core.checked_shape(shape, info)
    data = _json_data(inputs[0], binary)
    batch = core.from_binary(binary, shape) if data is None else _from_json(data, shape)
    return TensorRequest(batch, outputs, identifier)


def encode(
    inference: TensorRequest | PictureRequest, rows: Sequence[Row], info: ModelInfo, name: str
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if tensors follow that."""
    described, tails = [], []
    for output in inference.outputs:
        tensor = Tensor.of(output, rows, info)
        item: dict[str, Any] = {"name": output.name, "datatype": tensor.datatype, "shape": tensor.shape}
        if output.binary:
            tails.append(tensor.to_binary())
            item["parameters"] = {"binary_data_size": len(tails[-1])}
        elif isinstance(tensor.data, list):
            item["data"] = tensor.data
        elif np.isfinite(tensor.data).all():
            item["data"] = tensor.data.ravel()
        else:
            raise RequestError(
                500, f"The output {output.name!r} holds NaN or infinity, which JSON cannot carry."
            )
        described.append(item)
    echo = {} if inference.id is None else {"id": inference.id}
    response = {"model_name": name, "model_version": "1", **echo, "outputs": described}
    head = orjson.dumps(response, option=orjson.OPT_SERIALIZE_NUMPY)
    return b"".join([head, *tails]), len(head) if tails else None


def _json_data(tensor: dict[str, Any], binary: memoryview) -> list[Any] | None:
    """None where the data follows the JSON."""
    size = _parameter(tensor, "binary_data_size", int)
    if (size or 0) != len(binary):
        raise _bad(f"`binary_data_size` is {size or 0}, and {len(binary)} bytes follow the JSON.")
    if size is None:
        return _typed(tensor.get("data"), list, "The input's `data`")
    if tensor.get("data"):
        raise _bad("The input has both `data` and `binary_data_size`. Give one.")
    return None


def _from_base64(data: list[Any], count: int) -> list[bytes]:
    """JSON cannot carry a file's bytes."""
    texts = [item[0] if isinstance(item, list) and len(item) == 1 else item for item in data]
    if len(texts) != count:
        raise _bad(f"The shape takes {count} pictures, and `data` has {len(texts)}.")
    try:
        return [base64_text.decoded(_typed(text, str, "Each picture in `data`")) for text in texts]
    except ValueError as error:
        raise _bad(str(error)) from None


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


def _outputs(request: dict[str, Any], info: ModelInfo, has_pictures: bool) -> tuple[Output, ...]:
    all_binary = bool(_parameter(request, "binary_data_output", bool))

    def asked(item: dict[str, Any]) -> tuple[object, bool, int]:
        binary, classes = _parameter(item, "binary_data", bool), _parameter(item, "classification", int)
        return item.get("name"), all_binary if binary is None else binary, classes or 0

    every = [{"name": name} for name in core.output_names(info, has_pictures)]
    items = _typed(request.get("outputs") or every, list, "`outputs`")
    return core.checked_outputs(
        (asked(_typed(item, dict, "An output")) for item in items), info, has_pictures
    )


def _parameters(holder: dict[str, Any]) -> dict[str, Any]:
    parameters = _typed(holder.get("parameters") or {}, dict, "`parameters`")
    if "shared_memory_region" in parameters:
        raise _bad("Shared memory is not supported. Send tensors in the body.")
    return parameters


def _parameter(holder: dict[str, Any], name: str, kind: type[_Kind]) -> _Kind | None:
    value = _parameters(holder).get(name)
    return None if value is None else _typed(value, kind, f"`{name}`")


def _typed(value: object, kind: type[_Kind], what: str) -> _Kind:
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise _bad(f"{what} must be {_KIND_NAMES[kind]}.")
    return value


def _bad(message: str) -> RequestError:
    return RequestError(400, message)
