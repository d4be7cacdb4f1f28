"""Small HTTP servers on loopback: a proxy that records requests and injects faults, and a token service."""

import base64
import http.client
import json
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.registry.servers import PASSWORD, USER, certificate

DROP = object()
IDENTITY_TOKEN = "a-refresh-token"


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def query(self):
        return parse_qs(urlsplit(self.path).query)

    @property
    def uploads(self):
        return self.method in ("PUT", "PATCH") and "/blobs/uploads/" in self.path

    @property
    def uploads_layer(self):
        return self.uploads and self.body.startswith(b"\x1f\x8b")

    @property
    def writes_manifest(self):
        return self.method == "PUT" and "/manifests/" in self.path


@dataclass
class Answer:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


def refusal(status, code, message="", **headers):
    body = json.dumps({"errors": [{"code": code, "message": message}]}).encode()
    return Answer(status, body, {"Content-Type": "application/json", **headers})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            if self.connection.recv(1, socket.MSG_PEEK) == b"\x16":  # a TLS handshake
                self.connection.recv(1 << 16)
                self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _answer(self):
        headers = {name: ", ".join(self.headers.get_all(name)) for name in self.headers}
        request = Request(self.command, self.path, headers, self._body())
        self.server.owner.requests.append(request)
        answer = self.server.owner.answer(request)
        if answer is DROP:
            self.close_connection = True
            return
        self.send_response_only(answer.status)
        headers = {name: value for name, value in answer.headers.items() if name != "Transfer-Encoding"}
        if self.command != "HEAD":
            headers["Content-Length"] = len(answer.body)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = _answer

    def log_message(self, *arguments):
        pass


class Server:
    """Records requests, and answers 404."""

    def __init__(self):
        self.requests = []

    def answer(self, request):
        return Answer(404)

    @contextmanager
    def running(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.owner = self
        self.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield self
        finally:
            server.shutdown()
            server.server_close()


@dataclass
class Fault:
    applies: object
    answer: object
    left: float


class Proxy(Server):
    def __init__(self, upstream):
        super().__init__()
        self.upstream = upstream
        self.faults = []
        self._lock = threading.Lock()

    def inject(self, applies, answer, times=float("inf")):
        """`answer` is an Answer, DROP, or a function from the request to one."""
        self.faults.append(fault := Fault(applies, answer, times))
        return fault

    def answer(self, request):
        with self._lock:
            fault = next((fault for fault in self.faults if fault.left and fault.applies(request)), None)
            if fault:
                fault.left -= 1
        if not fault:
            return self.forward(request)
        return fault.answer(request) if callable(fault.answer) else fault.answer

    def forward(self, request):
        headers = {name: value for name, value in request.headers.items() if name != "Transfer-Encoding"}
        connection = http.client.HTTPConnection(self.upstream)
        try:
            # A server that refuses early stops reading, and has answered all the same.
            with suppress(ConnectionError):
                connection.request(request.method, request.path, request.body or None, headers)
            response = connection.getresponse()
            return Answer(response.status, response.read(), dict(response.getheaders()))
        finally:
            connection.close()

    def lose_reply(self, request):
        self.forward(request)
        return DROP

    @property
    def layer_uploads(self):
        return [request for request in self.requests if request.uploads_layer]

    @property
    def writes(self):
        return [request for request in self.requests if request.method not in ("GET", "HEAD")]


def _encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


class TokenService(Server):
    """Signs tokens for docker-registry. USER may push, "reader" may pull, and none sees the catalog."""

    # docker-registry accepts a token for this long after it has expired.
    _LEEWAY_SECONDS = 60

    def __init__(self, folder):
        super().__init__()
        self.cert, self.key = certificate(folder, "tokens")
        self.reset()

    def reset(self):
        self.requests.clear()
        self.issued = []
        self.seconds = self.announced_seconds = 300

    @property
    def configuration(self):
        realm = f"http://{self.host}/token"
        return {
            "token": {"realm": realm, "service": "tests", "issuer": "tests", "rootcertbundle": str(self.cert)}
        }

    def answer(self, request):
        if request.method == "POST":
            form = parse_qs(request.body.decode())
            user = USER if form["refresh_token"] == [IDENTITY_TOKEN] else None
            scopes, field_name = form["scope"][0].split(), "access_token"
        else:
            login = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            name, _, password = login.partition(":")
            user = name if password == PASSWORD or not login else None
            scopes, field_name = request.query.get("scope", []), "token"
        if user is None:
            return refusal(401, "UNAUTHORIZED", "incorrect username or password")
        allowed = {USER: ["pull", "push"], "reader": ["pull"]}.get(user, [])
        access = [
            {"type": kind, "name": name, "actions": [a for a in actions.split(",") if a in allowed]}
            for kind, name, actions in (scope.split(":") for scope in scopes)
        ]
        self.issued.append(token := self._signed(user, access))
        return Answer(200, json.dumps({field_name: token, "expires_in": self.announced_seconds}).encode())

    def _signed(self, user, access):
        chain = ["".join(self.cert.read_text().splitlines()[1:-1])]
        expires = int(time.time()) + 1 + self.seconds - self._LEEWAY_SECONDS
        claims = {"iss": "tests", "aud": "tests", "sub": user, "exp": expires, "access": access}
        claims["jti"] = str(len(self.issued))
        parts = ({"alg": "RS256", "typ": "JWT", "x5c": chain}, claims)
        text = b".".join(_encoded(json.dumps(part).encode()) for part in parts)
        command = ["openssl", "dgst", "-sha256", "-sign", self.key]
        signature = subprocess.run(command, input=text, capture_output=True, check=True).stdout
        return (text + b"." + _encoded(signature)).decode()
