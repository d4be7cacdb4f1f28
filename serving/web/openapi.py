"""The OpenAPI document, for the model being served."""

import re
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from torchcrate import __version__
from torchcrate.serving.service import Service
from torchcrate.serving.web.responses import json_response

_Schema = dict[str, Any]
_TEXT, _WHOLE, _NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
_FILE = {"type": "string", "format": "binary"}
_PNG = {"type": "string", "contentEncoding": "base64", "contentMediaType": "image/png"}
_ERRORS = {
    "400": "The picture or the request cannot be read.",
    "401": "The token is missing or wrong.",
    "408": "The upload stalled.",
    "413": "The body or the outputs that it asks for are too large, or it holds too many pictures.",
    "415": "The Content-Encoding is neither gzip nor deflate.",
    "422": "The picture is past the limit on pixels or aspect ratio, or a parameter is out of range.",
    "429": "The queue is full.",
    "500": "The model failed on this input.",
    "503": "The server is starting or stopping.",
}


def _list(item: _Schema) -> _Schema:
    return {"type": "array", "items": item}


def _object(optional: _Schema | None = None, /, **required: _Schema) -> _Schema:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def _reference(name: str) -> _Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _json(description: str, schema: _Schema) -> _Schema:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


_CLASS = {"index": _WHOLE, "label": _TEXT}
_EXTRAS = {
    "mask": _object(box=_list(_WHOLE), png=_PNG),
    "keypoints": _list(_object(x=_NUMBER, y=_NUMBER)),
}
_PREDICTIONS = {
    "classification": _object(predictions=_list(_object(**_CLASS, score=_NUMBER))),
    "detection": _object(
        size=_list(_WHOLE), detections=_list(_object(_EXTRAS, **_CLASS, score=_NUMBER, box=_list(_NUMBER)))
    ),
    "segmentation": _object(
        size=_list(_WHOLE),
        classes=_list(_object(**_CLASS, pixels=_WHOLE, share=_NUMBER, color=_TEXT)),
        mask=_PNG,
    ),
    "raw": _object(outputs={"type": "object"}),
}
_TENSOR = _object(
    {"data": _list({}), "parameters": {"type": "object"}}, name=_TEXT, datatype=_TEXT, shape=_list(_WHOLE)
)
_FAILURES = {status: _json(text, _reference("Error")) for status, text in _ERRORS.items()}


def _picture_route(summary: str, answer: _Schema) -> _Schema:
    options = {
        "top_k": ("How many classes a classifier names.", {**_WHOLE, "minimum": 1, "default": 5}),
        "min_score": ("The lowest score of a detection.", {**_NUMBER, "minimum": 0, "maximum": 1}),
    }
    form = {"type": "object", "properties": {"file": _list(_FILE)}, "description": "Any field name will do."}
    return {
        "summary": summary,
        "parameters": [
            {"name": name, "in": "query", "description": text, "schema": schema}
            for name, (text, schema) in options.items()
        ],
        "requestBody": {
            "required": True,
            "content": {
                "application/octet-stream": {"schema": _FILE},
                "multipart/form-data": {"schema": form},
            },
        },
        "responses": {"200": _json("The answer.", answer), **_FAILURES},
    }


def _infer_route() -> _Schema:
    wanted = _list(_object({"parameters": {"type": "object"}}, name=_TEXT))
    request = _object(
        {"id": _TEXT, "parameters": {"type": "object"}, "outputs": wanted}, inputs=_list(_TENSOR)
    )
    response = _object({"id": _TEXT}, model_name=_TEXT, outputs=_list(_TENSOR))
    return {
        "summary": "Open Inference Protocol: a normalised FP32 batch in, the model's raw outputs out",
        "requestBody": _json(
            "With Inference-Header-Content-Length, binary tensors follow the JSON.", request
        ),
        "responses": {"200": _json("The outputs.", response), **_FAILURES},
    }


def _get(summary: str, media_type: str = "application/json") -> _Schema:
    return {
        "get": {
            "summary": summary,
            "responses": {"200": {"description": summary, "content": {media_type: {}}}},
        }
    }


def _probe(summary: str, failing: str = "503") -> _Schema:
    responses = {"200": _json("Yes.", {"type": "object"}), failing: _json("No.", {"type": "object"})}
    return {"get": {"summary": summary, "security": [], "responses": responses}}


def _paths(name: str) -> _Schema:
    answer = {"oneOf": [_reference("Prediction"), _reference("Results")]}
    paths = {
        "/predict": {"post": _picture_route("Predict for one picture, or for several in a form", answer)},
        "/invocations": {"post": _picture_route("SageMaker's name for /predict", answer)},
        "/predictions/{model}": {"post": _picture_route("Predict, and answer in TorchServe's form", {})},
        "/v2": _get("The server's metadata"),
        "/v2/models/{model}": _get("The model's inputs and outputs"),
        "/v2/models/{model}/config": _get("The model's configuration, in Triton's form"),
        "/v2/models/{model}/infer": {"post": _infer_route()},
        "/v2/models/{model}/ready": _probe("Whether the model takes requests"),
        "/v2/health/live": _probe("Whether the server is alive"),
        "/v2/health/ready": _probe("Whether the server takes requests"),
        "/health/live": _probe("Whether the server is alive"),
        "/health/ready": _probe("Whether the server takes requests"),
        "/ping": _probe("Readiness, for TorchServe's and SageMaker's clients", "500"),
        "/metrics": _get("Prometheus metrics", "text/plain"),
    }
    model = {"name": "model", "in": "path", "required": True, "schema": {**_TEXT, "default": name}}
    for path, item in paths.items():
        for operation in item.values():
            operation["operationId"] = "_".join(re.findall(r"\w+", path))
        if "{model}" in path:
            item["parameters"] = [model]
    return paths


async def document(service: Service, request: Request) -> Response:
    result = {
        "anyOf": [_reference("Prediction"), _reference("Error")],
        **_object({"status": _WHOLE}, name=_TEXT),
    }
    schemas = {
        "Prediction": _PREDICTIONS[service.info.task],
        "Results": _object(results=_list(result)),
        "Error": _object(error=_TEXT),
    }
    return json_response(
        {
            "openapi": "3.1.0",
            "info": {"title": service.name, "version": __version__, "description": "Served by torchcrate."},
            "paths": _paths(service.name),
            "components": {
                "schemas": schemas,
                "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            },
            "security": [{"token": []}] if service.config.token else [],
        }
    )
