"""Sends a large answer at the client's pace. In one write, a copy would wait outside the memory budget."""

import asyncio
from collections.abc import AsyncIterator, Mapping

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from torchcrate.serving.server.http.gateway import UNTIL_SENT

_PIECE_BYTES = 256 * 1024


def paced_response(
    request: Request, parts: list[bytes], status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """JSON, unless `headers` name another type. The request's body must have been read."""
    size = sum(map(len, parts))
    headers = {"Content-Type": "application/json", "Content-Length": str(size), **(headers or {})}
    if size <= _PIECE_BYTES:
        return Response(b"".join(parts), status, headers)
    # An interrupted stream stays in a reference cycle, so `parts` must be the only holder, and be emptied.
    request.scope[UNTIL_SENT].callback(parts.clear)
    return StreamingResponse(_pieces(parts), status, headers)


async def _pieces(parts: list[bytes]) -> AsyncIterator[bytes]:
    for index, size in enumerate(map(len, parts)):
        for start in range(0, size, _PIECE_BYTES):
            await asyncio.sleep(0)  # sending waits only for a slow client
            yield parts[index][start : start + _PIECE_BYTES]
