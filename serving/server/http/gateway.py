"""Middleware for every request: the token, errors as JSON, headers, metrics and the log."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from torchcrate.serving import logs
from torchcrate.serving.errors import CLIENT_LEFT, RequestError
from torchcrate.serving.server import request_id
from torchcrate.serving.server.auth import is_authorised
from torchcrate.serving.server.http import page
from torchcrate.serving.server.service import Service

# The scope's key for an ExitStack that closes once the answer has been sent.
UNTIL_SENT = "torchcrate.until_sent"


class Gateway:
    def __init__(self, app: ASGIApp, service: Service, is_health: Callable[[str], bool]) -> None:
        self._app, self._service, self._is_health = app, service, is_health

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        scope["app"] = self._app  # with this key set, Starlette raises a 405 rather than answering in text
        exchange = _Exchange(self._service, Headers(scope=scope), receive, send)
        failure: Response | None = None
        reason = None
        try:
            if not exchange.authorised and not self._is_health(scope["path"]):
                raise _unauthorised(scope["path"])
            with ExitStack() as scope[UNTIL_SENT]:
                await self._app(scope, exchange.receive, exchange.send)
            if not exchange.complete:
                exchange.status, reason = CLIENT_LEFT, "The client left, or did not read its answer."
        except RequestError as error:
            failure = _error_response(error.status, reason := str(error.without_frames()))
        except HTTPException as error:
            failure = _error_response(error.status_code, reason := error.detail, error.headers)
        except Exception as error:
            logs.event("request failed", logging.ERROR, error, request_id=exchange.id)
            failure = _error_response(500, reason := "The server failed. Its log has the cause.")
        if not exchange.authorised and page.is_opened_in_browser(scope):
            failure = page.asking_for_token()
        if failure and not exchange.status:
            await failure(scope, exchange.receive, exchange.send)
        self._record(scope, exchange, time.perf_counter() - started, reason)
        await exchange.finish()

    def _record(self, scope: Scope, exchange: "_Exchange", seconds: float, reason: str | None) -> None:
        status = exchange.status
        # The route's pattern, since clients can make up any number of paths.
        route = scope.get("torchcrate.route", "other")
        self._service.record(route, status, seconds)
        routine = route == "/metrics" or self._is_health(scope["path"])
        logs.request(
            logging.DEBUG if routine else logging.ERROR if status == 500 else logging.INFO,
            method=scope["method"],
            path=scope["path"][:200],
            status=status,
            ms=round(seconds * 1000, 1),
            request_id=exchange.id,
            **({"reason": reason} if reason else {}),
        )


class _Exchange:
    """One request's messages.

    A refusal goes out before the body has arrived. Closing then would reset the connection, and many clients
    would never see the answer; so the rest is read, for a while, and thrown away.
    """

    def __init__(self, service: Service, headers: Headers, receive: Receive, send: Send) -> None:
        self._service, self._receive, self._send = service, receive, send
        self.id = request_id.taken_or_made(headers.get(request_id.HEADER))
        self.authorised = is_authorised(headers.get("authorization", ""), service.config.token)
        self._unread = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        self._awaits_continue = "expect" in headers
        self._lingers = False
        self.status = 0
        self.complete = False  # whether the whole answer was sent

    async def receive(self) -> Message:
        self._awaits_continue = False
        message = await self._receive()
        self._unread = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            never_comes = self._unread and (self._awaits_continue or self.status == 408)
            self._lingers = self._unread and not never_comes
            headers = MutableHeaders(scope=message)
            headers.append(request_id.HEADER, self.id)
            if self.authorised:
                headers.append("X-Torchcrate-Weights", self._service.digest)
            if never_comes or self._service.draining or (self._unread and self.status == 413):
                headers.append("Connection", "close")
        elif not message.get("more_body"):
            self.complete, message["more_body"] = True, self._lingers
        await self._send(message)

    async def finish(self) -> None:
        if self._lingers:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._service.config.upload_timeout):
                    while self._unread:
                        await self.receive()
            await self._send({"type": "http.response.body"})


def _unauthorised(path: str) -> HTTPException:
    # Some clients send a password only when challenged for one, and the token is that password.
    scheme = "Basic" if path == "/" else "Bearer"
    challenge = {"WWW-Authenticate": f'{scheme} realm="torchcrate"'}
    return HTTPException(401, "Send the server's token as `Authorization: Bearer TOKEN`.", challenge)


def _error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    retry = {"Retry-After": "1"} if status in (429, 503) else None
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status, headers or retry)
