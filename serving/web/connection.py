"""Limits on a connection that has no request running. uvicorn would wait for its headers for ever."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEADER_BYTES = 64 * 1024


def connection_class(timeout: float) -> type[asyncio.Protocol]:
    class Connection(HttpToolsProtocol):
        _deadline: asyncio.TimerHandle | None = None
        _header_bytes: int | None = None  # None unless headers are arriving

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            # Proxies and browsers open connections ahead of need.
            self._close_after(self.timeout_keep_alive)

        def connection_lost(self, exc: Exception | None) -> None:
            self._close_after(None)
            super().connection_lost(exc)

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._header_bytes = 0
            self._close_after(None)

        def on_headers_complete(self) -> None:
            self._header_bytes = None
            self._close_after(None)
            super().on_headers_complete()

        def data_received(self, data: bytes) -> None:
            if self._header_bytes is not None:
                self._header_bytes += len(data)
            super().data_received(data)
            if (self._header_bytes or 0) > _MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response("The request's headers are too long.")
            elif self._deadline is None and (self.cycle is None or self.cycle.response_complete):
                self._close_after(timeout)

        def _close_after(self, seconds: float | None) -> None:
            if self._deadline:
                self._deadline.cancel()
            self._deadline = None if seconds is None else self.loop.call_later(seconds, self.transport.close)

    return Connection
