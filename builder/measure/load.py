"""Load on a running server: each client sends its next picture as soon as it has an answer.

`http.client` costs a fraction of a fuller client's CPU time, which a server on the same machine would lose.
"""

import http.client
import re
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, urlsplit

from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.measure.timing import percentile
from torchcrate.builder.process import redact

_TIMEOUT_SECONDS = 120
_PAUSE_AFTER_FAILURE = 0.05
_PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
_BROKEN = (OSError, http.client.HTTPException)
_REMEDIES = {
    401: "Set TORCHCRATE_TOKEN to the server's token.",
    404: "Give the server's address alone, or with the route that takes pictures.",
    503: "Wait until /health/ready answers 200.",
}


@dataclass(frozen=True)
class Endpoint:
    url: str
    host: str
    port: int
    path: str
    secure: bool = False
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, url: str, token: str = "") -> Self:
        """An address without a route gets `/predict`."""
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            host, secure = (parts.hostname or "").encode("idna").decode(), parts.scheme == "https"
            port = parts.port or (443 if secure else 80)
            if (
                parts.scheme not in ("http", "https")
                or not re.fullmatch(r"[\w.:%-]+", host)
                or parts.username
            ):
                raise ValueError(url)
        except ValueError as error:
            raise InputError(
                f"URL={redact(url)} is not a server's address.",
                "Give one such as http://127.0.0.1:8080; a token goes into TORCHCRATE_TOKEN.",
            ) from error
        if not re.fullmatch("[ -~]*", token):
            raise InputError("TORCHCRATE_TOKEN cannot go into a header.", "Give one line of ASCII text.")
        route = parts.path if parts.path.strip("/") else "/predict"
        path = quote(route + (f"?{parts.query}" if parts.query else ""), safe="/?&=%:+,")
        headers = {"Content-Type": "application/octet-stream"}
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        return cls(f"{parts.scheme}://{parts.netloc}{path}", host, port, path, secure, headers)

    def connect(self) -> http.client.HTTPConnection:
        kind = http.client.HTTPSConnection if self.secure else http.client.HTTPConnection
        return kind(self.host, self.port, timeout=_TIMEOUT_SECONDS)

    def post(self, connection: http.client.HTTPConnection, body: bytes) -> tuple[int, bytes]:
        connection.request("POST", self.path, body, self.headers)
        response = connection.getresponse()
        return response.status, response.read()


@dataclass(frozen=True)
class Load:
    """Rate and latencies count good answers only; `failures` counts the rest by cause."""

    clients: int
    seconds: float
    answered: int
    requests_per_second: float
    latency_ms: dict[str, float]
    failures: dict[str, int]


def require_answer(endpoint: Endpoint, body: bytes) -> bytes:
    """One request, so that a wrong address, token or picture is named rather than timed."""
    try:
        with closing(endpoint.connect()) as connection:
            status, answer = endpoint.post(connection, body)
    except _BROKEN as error:
        raise StepError(
            f"{endpoint.url} does not answer: {error!r}.",
            "Check the address, and start the server with `torchcrate serve` or `torchcrate run`.",
        ) from error
    if status != 200:
        said = " ".join(answer[:300].decode(errors="replace").split())
        remedy = _REMEDIES.get(status, "Check the address and the picture.")
        raise StepError(f"{endpoint.url} answers {status}: {said}", remedy)
    return answer


def run(
    endpoint: Endpoint,
    body: bytes,
    clients: int,
    seconds: float,
    is_right: Callable[[bytes], bool] = lambda answer: True,
) -> Load:
    """Send for `seconds`, and at least once per client. Requests then in flight finish, and count."""
    latencies: list[float] = []
    failures: list[str] = []
    stop = threading.Event()

    def ask(connection: http.client.HTTPConnection) -> str | None:
        sent = time.perf_counter()
        try:
            status, answer = endpoint.post(connection, body)
        except _BROKEN as error:
            connection.close()  # the next request opens it again
            return type(error).__name__
        elapsed = time.perf_counter() - sent
        if status != 200:
            return f"status {status}"
        if not is_right(answer):
            return "wrong answer"
        latencies.append(elapsed)
        return None

    def client() -> None:
        with closing(endpoint.connect()) as connection:
            while True:
                if failure := ask(connection):
                    failures.append(failure)
                    stop.wait(_PAUSE_AFTER_FAILURE)
                if stop.is_set() or not seconds:
                    return

    threads = [threading.Thread(endpoint=client, daemon=True) for _ in range(clients)]
    started = time.perf_counter()
    try:
        for thread in threads:
            thread.start()
        stop.wait(min(seconds, threading.TIMEOUT_MAX))
    finally:
        stop.set()
    for thread in threads:
        thread.join()
    elapsed = time.perf_counter() - started
    spread = {name: percentile(latencies, rank) * 1e3 for name, rank in _PERCENTILES.items() if latencies}
    return Load(clients, elapsed, len(latencies), len(latencies) / elapsed, spread, dict(Counter(failures)))
