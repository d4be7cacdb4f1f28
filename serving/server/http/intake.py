"""Reads a request's body within the limits, and cancels its work if the client disconnects."""

import asyncio
import functools
import io
import zlib
from collections.abc import Awaitable, Callable, Iterator

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from torchcrate.serving.errors import RequestError
from torchcrate.serving.server.config import MIB
from torchcrate.serving.server.http.gateway import UNTIL_SENT
from torchcrate.serving.server.http.responses import CLIENT_LEFT, departure
from torchcrate.serving.server.memory_budget import Claim
from torchcrate.serving.server.service import Service

Endpoint = Callable[[Service, Request], Awaitable[Response]]

# An upload has stalled when it does not bring this much within the timeout; a trickle does not keep it open.
_PROGRESS_BYTES = 4096
_INFLATE_STEP = 256 * 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def with_body(handle: Callable[[Service, Request, "Body"], Awaitable[Response]]) -> Endpoint:
    """Give `handle` the body and one place in the queue, and cancel it if the client leaves."""

    @functools.wraps(handle)
    async def endpoint(service: Service, request: Request) -> Response:
        body = Body(service, request.scope[UNTIL_SENT].enter_context(service.request()))

        async def watch() -> None:
            await departure(request.receive)
            connected.reschedule(0)

        try:
            await body.read(request)
            # Only now, so that slow uploads cannot fill the queue.
            with service.queue_places(1):
                async with asyncio.timeout(None) as connected:
                    watcher = asyncio.create_task(watch())
                    try:
                        return await handle(service, request, body)
                    finally:
                        watcher.cancel()
        except (ClientDisconnect, TimeoutError):
            raise RequestError(CLIENT_LEFT, "The client left.") from None

    return endpoint


class Body:
    """Counts in its request's claim from its first byte."""

    def __init__(self, service: Service, claim: Claim) -> None:
        self.claim = claim
        self._service = service
        self._buffer = io.BytesIO()

    async def read(self, request: Request) -> None:
        inflater = _inflater(request.headers.get("content-encoding", ""))
        self._check_size(announced := int(request.headers.get("content-length", 0)))
        self.claim.check(announced)
        loop, seconds = asyncio.get_running_loop(), self._service.config.upload_timeout
        received = milestone = 0
        try:
            async with asyncio.timeout(seconds) as timeout:
                async for chunk in request.stream():  # the last one is empty
                    received += len(chunk)
                    self._check_size(received)
                    if received >= milestone + _PROGRESS_BYTES:
                        milestone = received
                        timeout.reschedule(loop.time() + seconds)
                    if inflater is None:
                        self._keep(chunk)
                        continue
                    for piece in inflater.feed(chunk):
                        self._keep(piece)
                        await asyncio.sleep(0)  # a few bytes can inflate for a long time
        except TimeoutError:
            raise RequestError(408, f"The upload stalled for {seconds} s.") from None

    def take(self) -> bytes:
        """Once only, so that the body is freed as soon as the taker has what it needs of it."""
        with self._buffer:
            return self._buffer.getvalue()

    def _keep(self, piece: bytes) -> None:
        self._check_size(self.claim.size + len(piece))
        self.claim.add(len(piece))
        self._buffer.write(piece)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._service.config.max_body):
            raise RequestError(413, f"The body is larger than the limit of {limit // MIB} MiB.")


class _Inflater:
    def __init__(self) -> None:
        self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """In small pieces, so that the size is checked before the memory is spent."""
        if not chunk and not self._stream.eof:
            raise RequestError(400, "The compressed body is cut short.")
        piece = b""
        while chunk or (len(piece) == _INFLATE_STEP and not self._stream.eof):
            if self._stream.eof:  # gzip allows one member after another
                self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece = self._stream.decompress(chunk, _INFLATE_STEP)
            except zlib.error as error:
                raise RequestError(400, f"The body does not match its Content-Encoding: {error}.") from None
            chunk = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            yield piece


def _inflater(encoding: str) -> _Inflater | None:
    if encoding.lower() in ("", "identity"):
        return None
    if encoding.lower() in ("gzip", "x-gzip", "deflate"):
        return _Inflater()
    raise RequestError(415, f"The Content-Encoding {encoding[:40]!r} is not supported. Use gzip or deflate.")
