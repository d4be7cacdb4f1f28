"""What uvicorn does not handle: clients that stall, too many connections, and offers to upgrade."""

import asyncio
import fcntl
import resource
import socket
import struct
import sys
import termios
from contextlib import suppress

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from torchcrate.serving import logs

_MAX_HEADER_BYTES = 64 * 1024
# Kept from clients, for the GPU's driver, late imports, /metrics and the next `accept`.
_SPARE_DESCRIPTORS = 256
_CHECKS_PER_TIMEOUT = 4


def connection_class(timeout: float) -> type[asyncio.Protocol]:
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
            client = self.transport.get_extra_info("socket")
            unsent = buffered + _unsent_by_kernel(client.fileno())
            self._stalled_checks = self._stalled_checks + 1 if unsent == self._unsent else 0
            self._unsent = unsent
            if self._stalled_checks < _CHECKS_PER_TIMEOUT:
                self._watch = self.loop.call_later(timeout / _CHECKS_PER_TIMEOUT, self._check_reader)
            else:
                logs.seldom("answer not read", unsent_bytes=unsent, seconds=timeout)
                # Drop the kernel's data and fail the pending write: uvloop ignores `abort` after `close`.
                with suppress(OSError):
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    client.shutdown(socket.SHUT_RDWR)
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
