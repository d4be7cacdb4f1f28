"""Runs the routes on uvicorn. All uses of its undocumented names are here, and bound its version.

- `Server.capture_signals` would stop listening at once on SIGTERM, and end by the signal rather than with 0.
- `Server.should_exit` and `server_state` are the only way to stop it, and to see its open connections.
- `Server.main_loop` and `Config.http_protocol_class` let a worker choose which connections it takes.
- `HttpToolsProtocol` and its `RequestResponseCycle` have no setting for clients that stall, for closing
  idle connections to make room, or for `Upgrade: h2c`, on which they drop the request's body.
"""

import asyncio
import fcntl
import resource
import socket
import struct
import sys
import termios
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from torchcrate.serving import logs
from torchcrate.serving.server.http.accept import accept_evenly
from torchcrate.serving.server.http.app import make_app
from torchcrate.serving.server.ledger import Count
from torchcrate.serving.server.lifecycle import Transport
from torchcrate.serving.server.service import Service

# Longer than load balancers keep an idle connection, or they would send requests into a closing one.
_KEEP_ALIVE_SECONDS = 75
_MAX_HEADER_BYTES = 64 * 1024
# Kept from clients, for the GPU's driver, late imports, /metrics and the next `accept`.
_SPARE_DESCRIPTORS = 256
_CHECKS_PER_TIMEOUT = 4


class HttpServer(uvicorn.Server, Transport):
    def __init__(self, service: Service, listener: socket.socket, shared: bool) -> None:
        self._connections = service.ledger.counts["connections"]
        config = uvicorn.Config(
            make_app(service),
            http=_connection_class(service.config.upload_timeout, self._connections),
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._listener, self._shared = listener, shared

    async def serve_clients(self) -> None:
        await self.serve([] if self._shared else [self._listener])

    async def main_loop(self) -> None:
        if not self._shared:
            return await super().main_loop()
        connection: Any = self.config.http_protocol_class
        protocol = partial(connection, self.config, self.server_state, {})
        accepting = accept_evenly(self._listener, protocol, self._connections, lambda: self.should_exit)
        await asyncio.gather(accepting, super().main_loop())
        return None

    def has_clients(self) -> bool:
        return bool(self.server_state.connections)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


def _connection_class(timeout: float, count: Count) -> type[asyncio.Protocol]:
    """A client may take `timeout` seconds over its headers, and pause as long while it reads an answer."""
    idle: dict[HttpToolsProtocol, None] = {}  # with no request running, the oldest first

    class Connection(HttpToolsProtocol):
        _deadline: asyncio.TimerHandle | None = None
        _header_bytes: int | None = None  # None unless headers are arriving
        _plain_head: bytes | None = None  # of a request that offered an upgrade, without the offer
        _watch: asyncio.TimerHandle | None = None
        _unsent: int | None = None  # at the last check
        _stalled_checks = 0

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            count.add(1)
            self._unanswered: list[RequestResponseCycle] = []
            # Proxies and browsers open connections ahead of need.
            self._close_after(self.timeout_keep_alive)
            idle[self] = None
            if len(self.connections) > (most := _max_connections()):
                logs.seldom("too many connections", most=most, remedy="Raise the limit on open files.")
                oldest = next(one for one in idle if not one.transport.get_write_buffer_size())
                del idle[oldest]
                oldest.transport.close()

        def connection_lost(self, exc: Exception | None) -> None:
            count.add(-1)
            idle.pop(self, None)
            self._close_after(None)
            if self._watch:
                self._watch.cancel()
            # uvicorn tells only the last of several pipelined requests.
            for cycle in self._unanswered:
                cycle.disconnected = True
                cycle.message_event.set()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            if self._header_bytes is not None:
                self._header_bytes += len(data)
            self._unset_keepalive_if_required()
            try:
                self._parse(data)
            except httptools.HttpParserError:
                logs.seldom("invalid HTTP request")
                self.send_400_response("Invalid HTTP request received.")
                return
            if (self._header_bytes or 0) > _MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response("The request's headers are too long.")
            elif self._deadline is None and (self.cycle is None or self.cycle.response_complete):
                self._close_after(timeout)

        def _parse(self, data: bytes) -> None:
            """Ignore `Upgrade`, as RFC 9110 allows. The parser skips such a request's body, so start over."""
            while True:
                try:
                    self.parser.feed_data(data)
                    return
                except httptools.HttpParserUpgrade as upgrade:
                    if self._plain_head is None:
                        raise httptools.HttpParserError("CONNECT is for proxies") from None
                    data, self._plain_head = self._plain_head + data[upgrade.args[0] :], None
                    self.parser = httptools.HttpRequestParser(self)
                    self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._header_bytes = 0
            self._close_after(None)

        def on_headers_complete(self) -> None:
            self._header_bytes = None
            self._close_after(None)
            if not self.parser.should_upgrade():
                super().on_headers_complete()
                self._unanswered.append(self.cycle)
                idle.pop(self, None)
            elif (method := self.parser.get_method()) != b"CONNECT":
                start = b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())
                headers = (b"%s: %s" % header for header in self.headers if header[0] != b"upgrade")
                self._plain_head = b"\r\n".join([start, *headers, b"", b""])

        def on_message_complete(self) -> None:
            if not self.parser.should_upgrade():
                super().on_message_complete()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            self._unanswered = [cycle for cycle in self._unanswered if not cycle.response_complete]
            if not self._unanswered and self in self.connections:
                idle[self] = None
            self._watch_reader()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._watch_reader()

        def _close_after(self, seconds: float | None) -> None:
            if self._deadline:
                self._deadline.cancel()
            self._deadline = None if seconds is None else self.loop.call_later(seconds, self.transport.close)

        def _watch_reader(self) -> None:
            """More was written, so earlier counts say nothing about the client."""
            self._unsent = None
            if self._watch is None:
                self._watch = self.loop.call_later(timeout / _CHECKS_PER_TIMEOUT, self._check_reader)

        def _check_reader(self) -> None:
            self._watch = None
            if not (buffered := self.transport.get_write_buffer_size()):
                return
            descriptor = self.transport.get_extra_info("socket").fileno()
            unsent = buffered + _unsent_by_kernel(descriptor)
            self._stalled_checks = self._stalled_checks + 1 if unsent == self._unsent else 0
            self._unsent = unsent
            if self._stalled_checks < _CHECKS_PER_TIMEOUT:
                self._watch = self.loop.call_later(timeout / _CHECKS_PER_TIMEOUT, self._check_reader)
            else:
                logs.seldom("answer not read", unsent_bytes=unsent, seconds=timeout)
                # Drop the kernel's data and fail the pending write: uvloop ignores `abort` after `close`.
                client = socket.socket(fileno=descriptor)  # uvloop's own object refuses `shutdown`
                with suppress(OSError):
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    client.shutdown(socket.SHUT_RDWR)
                client.detach()
                self.transport.abort()

    return Connection


def _max_connections() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit - min(_SPARE_DESCRIPTORS, limit // 2)


def _unsent_by_kernel(descriptor: int) -> int:
    """Linux holds megabytes, and asks for more only once a third has gone, which takes a slow reader long."""
    with suppress(OSError):
        return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0
