"""JSON answers. Every error has the form `{"error": "a sentence"}`."""

from collections.abc import Mapping

import orjson
from starlette.responses import Response


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    retry = {"Retry-After": "1"} if status in (429, 503) else {}
    text = message.encode(errors="replace").decode()
    return json_response({"error": text}, status, {**retry, **(headers or {})})
