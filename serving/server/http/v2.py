"""The routes of the Open Inference Protocol (KServe v2), and the `config` route that Triton adds."""

import re
import zlib

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from torchcrate.serving.outputs import Row
from torchcrate.serving.server import v2_answers, v2_metadata
from torchcrate.serving.server.http import tensors
from torchcrate.serving.server.http.intake import Body, with_body
from torchcrate.serving.server.http.paced import paced_response
from torchcrate.serving.server.service import Service
from torchcrate.serving.server.tensor_requests import PictureRequest, TensorRequest
from torchcrate.serving.server.thread_pool import PoolJob

_JSON_LENGTH = "Inference-Header-Content-Length"
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
# Parsed, the three bytes of `[],` become a Python list and a node of the parser's own.
_MEMORY_PER_JSON_BYTE = 32
# Binary data is aligned, and searched for NaN.
_MEMORY_PER_BINARY_BYTE = 2


async def server_metadata(service: Service, request: Request) -> Response:
    """The server's metadata"""
    return JSONResponse(v2_metadata.server())


async def model_metadata(service: Service, request: Request) -> Response:
    """The model's inputs and outputs"""
    return JSONResponse(v2_metadata.model(service))


async def model_config(service: Service, request: Request) -> Response:
    """The model's configuration, in Triton's form"""
    return JSONResponse(v2_metadata.configuration(service))


@with_body
async def infer(service: Service, request: Request, body: Body) -> Response:
    """Open Inference Protocol: a normalised FP32 batch or picture files in, the model's outputs out"""
    coding = _accepted_coding(request.headers.get("accept-encoding", ""))
    headers = {"Content-Encoding": coding} if coding else {}

    def parse(job: PoolJob) -> TensorRequest | PictureRequest:
        data, header = body.take(), request.headers.get(_JSON_LENGTH)
        length = tensors.json_length(header, data)
        job.reserve(_MEMORY_PER_JSON_BYTE * length + _MEMORY_PER_BINARY_BYTE * (len(data) - length))
        return tensors.parse(data, header, service.info, service.config.max_queue)

    def encode(rows: list[Row]) -> bytes:
        content, length = tensors.encode(inference, rows, service.info, service.name)
        if length is not None:
            headers.update({_JSON_LENGTH: str(length), "Content-Type": "application/octet-stream"})
        return zlib.compress(content, 1, _WINDOW_BITS[coding]) if coding else content

    inference = await service.pool.run(parse)
    content = await v2_answers.answer(service, body.claim, inference, encode)
    return paced_response(request, [content], 200, headers)


def _accepted_coding(header: str) -> str | None:
    offers = header.lower().replace(" ", "").split(",")
    accepted = {offer.partition(";")[0] for offer in offers if not re.search(r";q=0\.?0*$", offer)}
    return next((coding for coding in _WINDOW_BITS if coding in accepted), None)
