"""The routes of the Open Inference Protocol (KServe v2), and the `config` route that Triton adds."""

import re
import zlib
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from torchcrate import __version__
from torchcrate.serving import runtimes
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.server.http import tensors
from torchcrate.serving.server.http.intake import Body, with_body
from torchcrate.serving.server.http.responses import PacedResponse, json_response
from torchcrate.serving.server.service import Service
from torchcrate.serving.server.tensor_requests import TensorRequest, answer_tensors
from torchcrate.serving.server.thread_pool import Worker

_JSON_LENGTH = "Inference-Header-Content-Length"
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
# Parsed, the three bytes of `[],` become a Python list and a node of the parser's own.
_MEMORY_PER_JSON_BYTE = 32
# Binary data is aligned, and searched for NaN.
_MEMORY_PER_BINARY_BYTE = 2


async def server_metadata(service: Service, request: Request) -> Response:
    """The server's metadata"""
    extensions = ["binary_tensor_data", "classification", "model_configuration"]
    return json_response({"name": "torchcrate", "version": __version__, "extensions": extensions})


async def model_metadata(service: Service, request: Request) -> Response:
    """The model's inputs and outputs"""
    return json_response({"name": service.name, "versions": ["1"], **_signature(service.info)})


async def model_config(service: Service, request: Request) -> Response:
    """The model's configuration, in Triton's form"""
    signature = _signature(service.info)

    def described(tensor: dict[str, Any]) -> dict[str, Any]:
        return {
            "name": tensor["name"],
            "data_type": f"TYPE_{tensor['datatype']}",
            "dims": tensor["shape"][1:],
        }

    return json_response(
        {
            "name": service.name,
            "platform": signature["platform"],
            "max_batch_size": service.info.batch_size,
            "input": [{**described(tensor), "format": "FORMAT_NCHW"} for tensor in signature["inputs"]],
            "output": [described(tensor) for tensor in signature["outputs"]],
        }
    )


@with_body
async def infer(service: Service, request: Request, body: Body) -> Response:
    """Open Inference Protocol: a normalised FP32 batch in, the model's raw outputs out"""
    coding = _accepted_coding(request.headers.get("accept-encoding", ""))
    headers = {"Content-Encoding": coding} if coding else {}

    def parse(worker: Worker) -> TensorRequest:
        data, header = body.take(), request.headers.get(_JSON_LENGTH)
        length = tensors.json_length(header, data)
        worker.reserve(_MEMORY_PER_JSON_BYTE * length + _MEMORY_PER_BINARY_BYTE * (len(data) - length))
        return tensors.parse(data, header, service.info)

    def encode(rows: list[Row]) -> bytes:
        content, length = tensors.encode(inference, rows, service.info, service.name)
        if length is not None:
            headers[_JSON_LENGTH] = str(length)
        return zlib.compress(content, 1, _WINDOW_BITS[coding]) if coding else content

    inference = await service.pool.run(parse)
    # The inputs take the body's place, and `0,` is shorter than its float.
    body.claim.add(max(0, inference.inputs.nbytes - body.claim.size))
    content = await answer_tensors(service, body.claim, inference, encode)
    media_type = "application/octet-stream" if _JSON_LENGTH in headers else "application/json"
    return PacedResponse([content], 200, headers, media_type)


def _signature(info: ModelInfo) -> dict[str, Any]:
    return {
        "platform": runtimes.for_format(info.format, info.runtime).formats[info.format],
        "inputs": [{"name": info.input.name, "datatype": "FP32", "shape": tensors.input_shape(info)}],
        "outputs": [
            {"name": spec.name, "datatype": tensors.datatype(spec.dtype), "shape": [-1, *spec.shape[1:]]}
            for spec in info.outputs
        ],
    }


def _accepted_coding(header: str) -> str | None:
    offers = header.lower().replace(" ", "").split(",")
    accepted = {offer.partition(";")[0] for offer in offers if not re.search(r";q=0\.?0*$", offer)}
    return next((coding for coding in _WINDOW_BITS if coding in accepted), None)
