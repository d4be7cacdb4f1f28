"""What every call goes through: the token, reading and writing within the limits, metrics and the log."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc

from torchcrate.serving import logs
from torchcrate.serving.errors import CLIENT_LEFT, RequestError
from torchcrate.serving.server import request_id
from torchcrate.serving.server.auth import is_authorised
from torchcrate.serving.server.config import MIB
from torchcrate.serving.server.grpc.protocol import Method
from torchcrate.serving.server.ledger import Count
from torchcrate.serving.server.memory_budget import Claim, QueuedShare
from torchcrate.serving.server.service import Service

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
# Clients drop a status whose metadata is over 8 KiB, and a character may take 12 bytes there.
_MAX_REASON = 600
# What a call may send before its turn to be read.
WINDOW_BYTES = 256 * 1024


class Readers:
    """gRPC tells a message's size only once it holds all of it, so only a few are let in at a time.

    The others wait in their clients, held back by HTTP/2's flow control.
    """

    def __init__(self, service: Service, most: int, count: Count) -> None:
        """`count` is of those let in by all of the server's processes."""
        share = service.budget.buffer.size // 2
        self._size = min(service.config.max_body, share)
        self._turns = QueuedShare(min(most, share // self._size), count)
        self._seconds = service.config.upload_timeout

    @asynccontextmanager
    async def turn(self, claim: Claim | None) -> AsyncIterator[None]:
        """The message counts in `claim` as its window while it waits, and as a large one as it arrives."""
        if claim and self._turns.is_full():
            claim.add(WINDOW_BYTES)
        try:
            async with asyncio.timeout(self._seconds):
                await self._turns.take(lambda: 1)
        except TimeoutError:
            raise RequestError(429, "The server is busy with other uploads. Try again shortly.") from None
        try:
            if claim:
                claim.add(self._size - claim.size)
            yield
        finally:
            self._turns.release(1)
            if claim:
                claim.close()


@dataclass(frozen=True)
class Call:
    service: Service
    method: Method
    _context: Any
    _readers: Readers

    async def read(self, claim: Claim | None = None) -> bytes:
        """`claim` must be empty, and then holds the message."""
        config = self.service.config
        async with self._readers.turn(claim):
            try:
                async with asyncio.timeout(config.upload_timeout):
                    data = await self._context.read()
            except TimeoutError:
                raise RequestError(
                    408,
                    f"The message took over {config.upload_timeout} s to arrive (TORCHCRATE_UPLOAD_TIMEOUT).",
                ) from None
        if not isinstance(data, bytes):
            # gRPC refuses such a message by itself, and shows us only that none came.
            raise RequestError(413, f"The message is missing, or over {config.max_body // MIB} MiB.")
        if claim:
            claim.add(len(data))
        return data

    async def request(self) -> Any:
        return self.method.parse(await self.read())

    async def write(self, data: bytes) -> None:
        """With no timeout: gRPC holds the answer until it is read or the client is gone, so it must count."""
        try:
            await self._context.write(data)
        except grpc.aio.InternalError:
            raise asyncio.CancelledError from None  # as for a client that leaves at any other time

    async def reply(self, content: dict[str, Any]) -> None:
        await self.write(self.method.encode(content))


Endpoint = Callable[[Call], Awaitable[None]]


async def handle(call: Call, context: Any, endpoint: Endpoint, is_health: bool) -> None:
    service, started = call.service, time.perf_counter()
    metadata = dict(context.invocation_metadata())
    identifier = request_id.taken_or_made(metadata.get(request_id.HEADER))
    headers = [(request_id.HEADER, identifier)]
    if authorised := is_authorised(metadata.get("authorization", ""), service.config.token):
        headers.append(("x-torchcrate-weights", service.digest))
    # As trailers: once a client has seen headers, its retry policy no longer applies.
    context.set_trailing_metadata(headers)
    status, reason = CLIENT_LEFT, "The client left."
    try:
        if not (authorised or is_health):
            raise RequestError(401, "Send the server's token as the metadata `authorization: Bearer TOKEN`.")
        await endpoint(call)
        status, reason = 200, ""
    except RequestError as error:
        status, reason = error.status, str(error.without_frames())
    except Exception as error:
        logs.event("request failed", logging.ERROR, error, request_id=identifier)
        status, reason = 500, "The server failed. Its log has the cause."
    finally:
        seconds = time.perf_counter() - started
        service.record(call.method.path, status, seconds)
        logs.request(
            logging.DEBUG if is_health else logging.ERROR if status == 500 else logging.INFO,
            method="gRPC",
            path=call.method.path,
            status=status,
            ms=round(seconds * 1000, 1),
            request_id=identifier,
            **({"reason": reason} if reason else {}),
        )
    if status != 200:
        context.set_code(_CODES.get(status, grpc.StatusCode.INTERNAL))
        context.set_details(reason[:_MAX_REASON].encode(errors="replace").decode())
