"""Sends a large answer at the client's pace. In one write, a copy would wait outside the memory budget."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence

from starlette.responses import Response, StreamingResponse

_PIECE_BYTES = 256 * 1024


def paced_response(
    parts: Sequence[bytes], status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """JSON, unless `headers` name another type. The request's body must have been read."""
    size = sum(map(len, parts))
    headers = {"Content-Type": "application/json", "Content-Length": str(size), **(headers or {})}
    if size <= _PIECE_BYTES:
        return Response(b"".join(parts), status, headers)
    return StreamingResponse(_pieces(parts), status, headers)


async def _pieces(parts: Sequence[bytes]) -> AsyncIterator[bytes]:
    for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            await asyncio.sleep(0)  # sending waits only for a slow client
            yield part[start : start + _PIECE_BYTES]
