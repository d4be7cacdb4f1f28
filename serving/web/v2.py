"""The routes of the Open Inference Protocol (KServe v2), and the `config` route that Triton adds."""

import re
import zlib
from contextlib import closing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from torchcrate import __version__
from torchcrate.serving.backends.base import Row
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.service import Service
from torchcrate.serving.web import tensors
from torchcrate.serving.web.intake import with_body
from torchcrate.serving.web.output_budget import OutputBudget
from torchcrate.serving.web.responses import json_response
from torchcrate.serving.workers import Reserve

_JSON_LENGTH = "Inference-Header-Content-Length"
_PLATFORMS = {"torchscript": "pytorch_torchscript", "export": "pytorch_export", "onnx": "onnx_onnxv1"}
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
# Parsed, the three bytes of `[],` become a Python list and a node of the parser's own.
_MEMORY_A_JSON_BYTE = 32


async def server_metadata(service: Service, request: Request) -> Response:
    extensions = ["binary_tensor_data", "classification", "model_configuration"]
    return json_response({"name": "torchcrate", "version": __version__, "extensions": extensions})


async def model_metadata(service: Service, request: Request) -> Response:
    return json_response({"name": service.name, "versions": ["1"], **_signature(service.info)})


async def model_config(service: Service, request: Request) -> Response:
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
async def infer(service: Service, request: Request, body: bytes) -> Response:
    header = request.headers.get(_JSON_LENGTH)
    coding = _accepted_coding(request.headers.get("accept-encoding", ""))

    def parse(reserve: Reserve) -> tensors.Inference:
        reserve(_MEMORY_A_JSON_BYTE * tensors.json_length(header, body))
        return tensors.parse(body, header, service.info)

    def respond(reserve: Reserve) -> Response:
        reserve(budget.encoding)
        content, length = tensors.encode(inference, rows, service.info, service.name)
        headers = {} if length is None else {_JSON_LENGTH: str(length)}
        if coding:
            content = zlib.compress(content, 1, _WINDOW_BITS[coding])
            headers["Content-Encoding"] = coding
        return Response(
            content, 200, headers, "application/json" if length is None else "application/octet-stream"
        )

    inference = await service.workers.run(parse)
    rows: list[Row] = []
    step = service.info.batch_size
    with closing(OutputBudget(service, inference, len(body))) as budget:
        for start in range(0, len(inference.inputs), step):
            rows += budget.keep(await service.infer(inference.inputs[start : start + step]))
        return await service.workers.run(respond)


def _signature(info: ModelInfo) -> dict[str, Any]:
    return {
        "platform": _PLATFORMS.get(info.format, info.format),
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
