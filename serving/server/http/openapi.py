"""The OpenAPI document, for the model being served."""

import re

from starlette.requests import Request
from starlette.responses import Response

from torchcrate import __version__
from torchcrate.serving.server.http.responses import json_response
from torchcrate.serving.server.service import Service
from torchcrate.serving.tasks.schema import INTEGER, NUMBER, TEXT, Schema, array, record

_FILE = {"type": "string", "format": "binary"}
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


def _reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _json(description: str, schema: Schema) -> Schema:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


_TENSOR = record(
    {"data": array({}), "parameters": {"type": "object"}}, name=TEXT, datatype=TEXT, shape=array(INTEGER)
)
_FAILURES = {status: _json(text, _reference("Error")) for status, text in _ERRORS.items()}


def _picture_route(summary: str, answer: Schema) -> Schema:
    options = {
        "top_k": ("How many classes a classifier names.", {**INTEGER, "minimum": 1, "default": 5}),
        "min_score": ("The lowest score of a detection.", {**NUMBER, "minimum": 0, "maximum": 1}),
    }
    form = {"type": "object", "properties": {"file": array(_FILE)}, "description": "Any field name will do."}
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


def _infer_route() -> Schema:
    wanted = array(record({"parameters": {"type": "object"}}, name=TEXT))
    request = record({"id": TEXT, "parameters": {"type": "object"}, "outputs": wanted}, inputs=array(_TENSOR))
    response = record({"id": TEXT}, model_name=TEXT, outputs=array(_TENSOR))
    return {
        "summary": "Open Inference Protocol: a normalised FP32 batch in, the model's raw outputs out",
        "requestBody": _json(
            "With Inference-Header-Content-Length, binary tensors follow the JSON.", request
        ),
        "responses": {"200": _json("The outputs.", response), **_FAILURES},
    }


def _get(summary: str, media_type: str = "application/json") -> Schema:
    return {
        "get": {
            "summary": summary,
            "responses": {"200": {"description": summary, "content": {media_type: {}}}},
        }
    }


def _probe(summary: str, failing: str = "503") -> Schema:
    responses = {"200": _json("Yes.", {"type": "object"}), failing: _json("No.", {"type": "object"})}
    return {"get": {"summary": summary, "security": [], "responses": responses}}


def _paths(name: str) -> Schema:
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
    model = {"name": "model", "in": "path", "required": True, "schema": {**TEXT, "default": name}}
    for path, item in paths.items():
        for operation in item.values():
            operation["operationId"] = "_".join(re.findall(r"\w+", path))
        if "{model}" in path:
            item["parameters"] = [model]
    return paths


async def document(service: Service, request: Request) -> Response:
    result = {
        "anyOf": [_reference("Prediction"), _reference("Error")],
        **record({"status": INTEGER}, name=TEXT),
    }
    schemas = {
        "Prediction": service.predictor.task.schema,
        "Results": record(results=array(result)),
        "Error": record(error=TEXT),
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
