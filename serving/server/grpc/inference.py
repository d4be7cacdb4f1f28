"""The calls that describe the model and run it."""

import math
from typing import Any

import numpy as np

from torchcrate.serving.errors import RequestError
from torchcrate.serving.outputs import Row
from torchcrate.serving.server import tensor_requests as core
from torchcrate.serving.server import v2_answers, v2_metadata
from torchcrate.serving.server.grpc.calls import Call
from torchcrate.serving.server.memory_budget import Claim
from torchcrate.serving.server.options import options_in
from torchcrate.serving.server.service import Service
from torchcrate.serving.server.tensor_requests import PictureRequest, TensorRequest
from torchcrate.serving.server.thread_pool import PoolJob

# The parsed message, its data as Python's bytes, and the batch or the pictures.
_MEMORY_PER_BYTE = 4


async def server_metadata(call: Call) -> None:
    await call.reply(v2_metadata.server())


async def model_metadata(call: Call) -> None:
    await _check_model(call)
    await call.reply(v2_metadata.model(call.service))


async def model_config(call: Call) -> None:
    await _check_model(call)
    await call.reply({"config": v2_metadata.configuration(call.service)})


async def model_infer(call: Call) -> None:
    with call.service.request() as claim:
        await call.write(await _answer(call, claim))


async def _check_model(call: Call) -> None:
    request = await call.request()
    call.service.check_model(request.name, request.version or "1")


async def _answer(call: Call, claim: Claim) -> bytes:
    service = call.service

    def parse(job: PoolJob) -> TensorRequest | PictureRequest:
        job.reserve(_MEMORY_PER_BYTE * len(unparsed[0]))
        return _checked(call.method.parse(unparsed.pop()), service)

    def encode(rows: list[Row]) -> bytes:
        response = call.method.response(model_name=service.name, model_version="1", id=request.id)
        for output in request.outputs:
            tensor = v2_answers.Tensor.of(output, rows, service.info)
            response.outputs.add(name=output.name, datatype=tensor.datatype, shape=tensor.shape)
            response.raw_output_contents.append(tensor.to_binary())
        return bytes(response.SerializeToString())

    unparsed = [await call.read(claim)]  # in a list, so that parsing frees it
    # Only now, so that slow uploads cannot fill the queue.
    with service.queue_places(1):
        request = await service.pool.run(parse)
        return await v2_answers.answer(service, claim, request, encode)


def _checked(message: Any, service: Service) -> TensorRequest | PictureRequest:
    info = service.info
    service.check_model(message.model_name, message.model_version or "1")
    has_pictures = core.takes_pictures([(one.name, one.datatype) for one in message.inputs[:2]], info)
    asked = ((one.name, True, _classes(one)) for one in message.outputs)
    every = ((name, True, 0) for name in core.output_names(info, has_pictures))
    outputs = core.checked_outputs(asked if message.outputs else every, info, has_pictures)
    tensor, raw = message.inputs[0], message.raw_input_contents
    _refuse_shared_memory(tensor)
    shape = list(tensor.shape[:8])
    field = "bytes_contents" if has_pictures else "fp32_contents"
    typed = getattr(tensor.contents, field)
    if len(raw) + bool(typed) != 1:
        raise RequestError(400, f"Give the input's data once: in `raw_input_contents` or in `{field}`.")
    if has_pictures:
        count = core.picture_count(shape, service.config.max_queue)
    else:
        count = math.prod(core.checked_shape(shape, info))
    if typed and len(typed) != count:
        raise RequestError(400, f"The shape {shape} takes {count} values, and `{field}` has {len(typed)}.")
    if has_pictures:
        pictures = list(typed) if typed else core.pictures_from_binary(memoryview(raw[0]), count)
        options = options_in({name: _value(message, name) for name in ("top_k", "min_score")})
        return PictureRequest(pictures, outputs, options, message.id)
    if typed:
        return TensorRequest(np.fromiter(typed, np.float32, count).reshape(shape), outputs, message.id)
    return TensorRequest(core.from_binary(memoryview(raw[0]), shape), outputs, message.id)


def _classes(output: Any) -> int:
    _refuse_shared_memory(output)
    if (count := _value(output, "classification")) is not None and type(count) is not int:
        raise RequestError(400, "`classification` must be a whole number.")
    return count or 0


def _refuse_shared_memory(holder: Any) -> None:
    if "shared_memory_region" in holder.parameters:
        raise RequestError(400, "Shared memory is not supported. Send tensors in the message.")


def _value(holder: Any, name: str) -> Any:
    parameter = holder.parameters.get(name)
    field = None if parameter is None else parameter.WhichOneof("parameter_choice")
    return getattr(parameter, field) if field else None
