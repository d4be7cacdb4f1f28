"""The OpenAPI document, derived from the table of routes, the model's signature and its task's schema."""

import re
from collections import defaultdict

from torchcrate import __version__
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.server import request_id
from torchcrate.serving.server.http.intake import Endpoint
from torchcrate.serving.server.http.json_pictures import PICTURE_KEYS
from torchcrate.serving.server.service import Service
from torchcrate.serving.server.tensor_requests import MAX_ROWS, PICTURE_INPUT, input_shape, output_names
from torchcrate.serving.tasks.base import Options
from torchcrate.serving.tasks.schema import INTEGER, NUMBER, TEXT, Schema, array, record

# Methods, path, the endpoint, whose docstring is the summary, and the rest of its OpenAPI operation.
Routes = list[tuple[str, str, Endpoint, Schema]]


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _json(description: str, schema: Schema, *other_types: str) -> Schema:
    content = {"application/json": {"schema": schema}, **{name: {} for name in other_types}}
    return {"description": description, "content": content}


def _parameter(name: str, place: str, description: str, **schema: object) -> Schema:
    presence = {"path": {"required": True}, "query": {"allowEmptyValue": True}}.get(place, {})
    return {"name": name, "in": place, "description": description, "schema": schema, **presence}


_OBJECT, _FILE = {"type": "object"}, {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"file": array(_FILE)}, "description": "Any field name will do."}
_PICTURES = {
    "application/octet-stream": {"schema": _FILE},
    "multipart/form-data": {"schema": _FORM},
    "application/json": {"schema": _ref("Images")},
}
_OPTIONS = [
    _parameter("top_k", "query", "How many classes to name.", **INTEGER, minimum=1, default=Options.top_k),
    _parameter("min_score", "query", "The lowest score of a detection.", **NUMBER, minimum=0, maximum=1),
]
_REQUEST_ID = _parameter(
    request_id.HEADER,
    "header",
    f"Returned and logged. Replaced unless it is 1 to {request_id.MAX_LENGTH} ASCII characters.",
    **TEXT,
)
_RETURNED = {"headers": {request_id.HEADER: {"required": True, "schema": TEXT}}}
_FAILURES = {
    status: _json(description, _ref("Error"))
    for status, description in {
        "400": "The picture or the request cannot be read.",
        "408": "The upload stalled.",
        "413": "The body or the outputs that it asks for are too large, or it holds too many pictures.",
        "415": "The Content-Encoding is neither gzip nor deflate.",
        "422": "The picture is past the limit on pixels or aspect ratio, or a parameter is out of range.",
        "429": "The queue is full.",
        "500": "The model failed on this input.",
        "503": "The server is starting or stopping.",
    }.items()
}

JSON = {"responses": {"200": _json("OK.", _OBJECT)}}
PAGE = {"responses": {"200": {"description": "OK.", "content": {"text/html": {}}}}}
_METRICS_TYPES: Schema = {"text/plain": {}, "application/openmetrics-text": {}}
METRICS = {"responses": {"200": {"description": "OK.", "content": _METRICS_TYPES}}}
PROBE = {"responses": {"200": _json("Yes.", _OBJECT), "503": _json("No.", _OBJECT)}}
PING = {"responses": {"200": _json("Yes.", _OBJECT), "500": _json("No.", _OBJECT)}}
PREDICT = {
    "parameters": _OPTIONS,
    "requestBody": {"required": True, "content": _PICTURES},
    "responses": {"200": _json("The answer.", {"anyOf": [_ref("Prediction"), _ref("Results")]}), **_FAILURES},
}
TORCHSERVE = {**PREDICT, "responses": {"200": _json("The answer.", {}), **_FAILURES}}
V1_MODELS = {"responses": {"200": _json("OK.", record(models=array(TEXT)))}}
V1_PREDICT = {
    "parameters": _OPTIONS,
    "requestBody": {"required": True, **_json("One bad instance fails the request.", _ref("Instances"))},
    "responses": {"200": _json("The answers.", record(predictions=array(_ref("Prediction")))), **_FAILURES},
}
_BINARY = "With Inference-Header-Content-Length, binary tensors follow the JSON."
INFER = {
    "requestBody": {"required": True, **_json(_BINARY, _ref("InferRequest"))},
    "responses": {"200": _json(_BINARY, _ref("InferResponse"), "application/octet-stream"), **_FAILURES},
}


def document(service: Service, guarded: Routes, unguarded: Routes) -> Schema:
    in_path = {
        "model": _parameter("model", "path", "The model's name.", **TEXT, default=service.name),
        "version": _parameter("version", "path", "The only version.", **TEXT, enum=["1", "1.0"]),
    }
    paths: Schema = defaultdict(dict)
    for route in guarded + unguarded:
        methods, path, endpoint, operation = route
        needs_token = service.config.token and route in guarded
        responses = dict(operation["responses"])
        if operation in (PREDICT, TORCHSERVE) and service.predictor.may_answer_png:
            responses["200"] = _or_png(responses["200"])
        if needs_token:
            responses["401"] = _json("The token is missing or wrong.", _ref("Error"))
        if names := re.findall("{(.+?)}", path):
            responses["404"] = _json("The server has no such model or version.", _ref("Error"))
            paths[path]["parameters"] = [in_path[name] for name in names]
        if "requestBody" in operation:
            operation = operation | {"parameters": [*operation.get("parameters", ()), _REQUEST_ID]}
        for index, method in enumerate(methods.lower().split()):
            words = re.findall(r"\w+", path) or ["page"]
            paths[path][method] = operation | {
                "summary": endpoint.__doc__,
                "operationId": "_".join([*words, method] if index else words),
                "security": [{"token": []}] if needs_token else [],
                "responses": {status: response | _RETURNED for status, response in responses.items()},
            }
    answered = record(result=_ref("Prediction")) if service.predictor.reshapes else _ref("Prediction")
    result = {"anyOf": [answered, _ref("Error")], **record({"status": INTEGER}, name=TEXT)}
    schemas = {
        "Prediction": service.predictor.schema,
        "Results": record(results=array(result)),
        "Error": record(error=TEXT),
        **_base64_schemas(),
        **_infer_schemas(service.info, service.config.max_queue),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": service.name, "version": __version__, "description": "Served by torchcrate."},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _or_png(response: Schema) -> Schema:
    description = "The answer. For one picture and `Accept: image/png`, the PNG itself."
    return {"description": description, "content": {**response["content"], "image/png": {"schema": _FILE}}}


def _base64_schemas() -> Schema:
    text = {**TEXT, "description": "A picture's file as base64, or as a data: URL. No other URL is fetched."}
    forms = [text, *(record(**{key: text}) for key in PICTURE_KEYS)]
    forms += [record(**{key: record(b64=text)}) for key in PICTURE_KEYS[1:]]
    pictures = {**array(_ref("Base64")), "minItems": 1}
    options = {option["name"]: option["schema"] for option in _OPTIONS}
    extras = {**options, "parameters": record(options)}
    return {
        "Base64": {"anyOf": forms},
        "Images": {"oneOf": [record(extras, image=_ref("Base64")), record(extras, images=pictures)]},
        "Instances": {"oneOf": [record(extras, instances=pictures), record(extras, inputs=pictures)]},
    }


def _infer_schemas(info: ModelInfo, most_pictures: int) -> Schema:
    def optional(schema: Schema) -> Schema:
        """The server takes any empty value for a missing one."""
        return {"anyOf": [schema, {"enum": [None, False, 0, "", [], {}]}]}

    sides = [{**INTEGER, "minimum": 1, "maximum": MAX_ROWS}]
    sides += [{"const": side} for side in input_shape(info)[1:]]
    shape = {"type": "array", "prefixItems": sides, "minItems": 4, "maxItems": 4}
    parameters = {"parameters": optional(_OBJECT)}
    data = {"data": array({"type": ["number", "array"]})}
    tensor = record(
        data | parameters, name={"const": info.input.name}, datatype={"const": "FP32"}, shape=shape
    )
    how_many = {**INTEGER, "minimum": 1, "maximum": most_pictures}
    count = {"type": "array", "prefixItems": [how_many, {"const": 1}], "minItems": 1, "maxItems": 2}
    files = {"data": {**array({"type": ["string", "array"]}), "description": "Picture files, in base64."}}
    pictures = record(
        files | parameters, name={"const": PICTURE_INPUT}, datatype={"const": "BYTES"}, shape=count
    )
    inputs = {**array({"anyOf": [tensor, pictures]}), "minItems": 1, "maxItems": 1}
    names = output_names(info, pictures=True)
    wanted = {**array(record(parameters, name={"enum": names})), "uniqueItems": True}
    extras = {"id": {"type": ["string", "null"]}, "outputs": optional(wanted), **parameters}
    output = record(
        {"data": array({}), "parameters": _OBJECT}, name=TEXT, datatype=TEXT, shape=array(INTEGER)
    )
    return {
        "InferRequest": record(extras, inputs=inputs),
        "InferResponse": record({"id": TEXT}, model_name=TEXT, model_version=TEXT, outputs=array(output)),
    }
