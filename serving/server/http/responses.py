"""HTTP responses. Every error has the form `{"error": "a sentence"}`."""

import asyncio
from collections.abc import Mapping, Sequence

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from torchcrate.serving.errors import RequestError

CLIENT_LEFT = 499
_PIECE_BYTES = 256 * 1024


class PacedResponse(Response):
    """Sent at the client's pace. In one write, a copy would wait in the connection, outside the budget.

    The request's body must have been read.
    """

    def __init__(
        self,
        parts: Sequence[bytes],
        status: int = 200,
        headers: Mapping[str, str] | None = None,
        media_type: str = "application/json",
    ) -> None:
        self._parts, self.size = parts, sum(map(len, parts))
        super().__init__(None, status, {**(headers or {}), "Content-Length": str(self.size)}, media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        if self.size <= _PIECE_BYTES:
            await send({"type": "http.response.body", "body": b"".join(self._parts)})
            return
        left = asyncio.create_task(departure(receive))
        try:
            for part in self._parts:
                for start in range(0, len(part), _PIECE_BYTES):
                    await asyncio.sleep(0)  # `send` waits only for a slow client
                    if left.done():
                        raise RequestError(CLIENT_LEFT, "The client left, or did not read its answer.")
                    piece = part[start : start + _PIECE_BYTES]
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            left.cancel()


async def departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    retry = {"Retry-After": "1"} if status in (429, 503) else {}
    text = message.encode(errors="replace").decode()
    return json_response({"error": text}, status, {**retry, **(headers or {})})
