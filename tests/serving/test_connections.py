"""Clients that do not read, that offer an upgrade, and that are too many."""

import errno
import http.client
import json
import logging
import resource
import select
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from tests.preprocessing.pictures import plain
from tests.serving.folders import is_answer_to
from tests.serving.process import IMAGE_COMMAND, PATIENCE, started, until
from torchcrate.serving import logs

RED, BLUE = plain("red"), plain("blue")
# More than the kernel's buffers hold.
LARGE = 16 << 20
# The real server, with a page as large as a batch of masks.
LARGE_PAGE = f"""
from starlette.responses import Response
from torchcrate.serving import main
from torchcrate.serving.server.http import app

async def large(service, request):
    return Response(bytes({LARGE}))

app.GUARDED_ROUTES.append(("GET", "/large", large, {{}}))
main.main()
"""
# What curl --http2 and Java's HttpClient add.
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"


@pytest.fixture(scope="module")
def impatient(folder, tmp_path_factory):
    command = [sys.executable, "-c", LARGE_PAGE]
    with started(folder, tmp_path_factory.mktemp("impatient"), command, upload_timeout=1) as running:
        yield running


def ask_for_much(server, headers=b"", times=1):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    client.settimeout(PATIENCE)
    client.connect(("127.0.0.1", server.port))
    client.sendall(b"GET /large HTTP/1.1\r\nHost: here\r\n%s\r\n" % headers * times)
    return client


def was_reset(client):
    poll = select.poll()
    poll.register(client, select.POLLERR)
    return poll.poll(0)


@pytest.mark.slow
def test_a_client_that_does_not_read_is_dropped(impatient):
    with (
        ask_for_much(impatient) as kept_alive,
        ask_for_much(impatient, b"Connection: close\r\n") as closing,
        ask_for_much(impatient, times=3) as pipelining,
    ):
        until(lambda: all(map(was_reset, (kept_alive, closing, pipelining))), 30)
    assert is_answer_to(RED, impatient.http.post("/predict", content=RED).json())
    assert len(impatient.events("answer not read")) == 1 and "Traceback" not in impatient.output()


@pytest.mark.slow
def test_a_slow_but_steady_reader_gets_its_whole_answer(impatient):
    with ask_for_much(impatient) as client:
        response = http.client.HTTPResponse(client)
        response.begin()
        size = 0
        for _ in range(60):
            size += len(response.read(8192))
            time.sleep(0.05)
        assert size + len(response.read()) == LARGE


def offering(picture, chunked=False, headers=b""):
    head = b"POST /predict HTTP/1.1\r\nHost: here\r\n" + H2C + headers
    if not chunked:
        return head + b"Content-Length: %d\r\n\r\n" % len(picture) + picture
    chunks = (b"%x\r\n%s\r\n" % (len(part), part) for part in (picture[:9], picture[9:], b""))
    return head + b"Transfer-Encoding: chunked\r\n\r\n" + b"".join(chunks)


def next_answer(stream):
    assert stream.readline() == b"HTTP/1.1 200 OK\r\n"
    return json.loads(stream.read(int(http.client.parse_headers(stream)["Content-Length"])))


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("piece", [7, 1 << 20])
def test_an_offer_to_upgrade_is_answered_over_http_1_1(server, chunked, piece):
    with server.connect() as client, client.makefile("rb") as stream:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for picture, headers in ((RED, b""), (BLUE, b""), (RED, b"Connection: close\r\n")):
            request = offering(picture, chunked, headers)
            for start in range(0, len(request), piece):
                client.sendall(request[start : start + piece])
            assert is_answer_to(picture, next_answer(stream))
        assert stream.read() == b""
    assert "upgrade" not in server.output().lower()


def test_pipelined_offers_are_answered_in_order(server):
    probe = b"GET /health/live HTTP/1.1\r\nHost: here\r\n" + H2C + b"\r\n"
    with server.connect() as client, client.makefile("rb") as stream:
        client.sendall(offering(RED) + probe + offering(BLUE, chunked=True))
        assert is_answer_to(RED, next_answer(stream))
        assert next_answer(stream)["live"]
        assert is_answer_to(BLUE, next_answer(stream))


@pytest.mark.parametrize("header", ["Expect:", "Expect: 100-continue", "Transfer-Encoding: chunked"])
def test_curl_with_http2(server, header):
    command = ["curl", "-sS", "--noproxy", "*", "--http2", "-H", header, "--data-binary", "@-"]
    done = subprocess.run([*command, f"{server.url}/predict"], input=RED, capture_output=True, check=True)
    assert is_answer_to(RED, json.loads(done.stdout))


@pytest.mark.parametrize("headers", [b"", H2C])
def test_connect_is_refused(server, headers):
    with server.connect() as client:
        client.sendall(b"CONNECT /predict HTTP/1.1\r\nHost: here\r\n%s\r\n" % headers)
        assert client.recv(100).startswith(b"HTTP/1.1 400")


@pytest.mark.slow
def test_more_connections_than_file_descriptors_leave_it_serving_and_quiet(folder, tmp_path):
    with started(folder, tmp_path, log_level="warning") as server, ExitStack() as crowd:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (128, 128))
        uploading = server.begin(RED[:20], headers={"Content-Length": str(len(RED))})
        for _ in range(400):
            crowd.enter_context(server.connect())
        for path in ("/health/live", "/metrics", "/"):
            assert server.http.get(path).status_code == 200
        uploading.send(RED[20:])
        assert is_answer_to(RED, json.load(uploading.getresponse()))
        uploading.close()
        events = [json.loads(line)["event"] for line in server.output().splitlines()]
        assert events == ["listening", "ready", "too many connections"]


@pytest.mark.slow
def test_with_no_file_descriptor_left_it_answers_and_recovers(folder, tmp_path):
    with started(folder, tmp_path) as server:
        assert server.http.post("/predict", content=RED).status_code == 200
        assert server.http.get("/").status_code == 200
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        for _ in range(20):
            server.http.get("/")
        assert is_answer_to(RED, server.http.post("/predict", content=RED).json())
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)
        assert server.http.get("/").status_code == 200
    assert "Traceback" not in server.output()


def test_a_lack_of_file_descriptors_is_one_log_line(caplog, monkeypatch):
    monkeypatch.setattr(logs, "_quiet_until", {})
    for _ in range(20):
        logs.event("request failed", logging.ERROR, OSError(errno.EMFILE, "Too many open files"))
    assert [(line.message, line.exc_info) for line in caplog.records] == [("out of file descriptors", None)]


@pytest.mark.slow
def test_it_takes_all_the_file_descriptors_that_it_may(folder, tmp_path):
    command = ["sh", "-c", 'ulimit -Sn 100; exec "$@"', "sh", *IMAGE_COMMAND]
    with started(folder, tmp_path, command) as server:
        soft, hard = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    assert soft == hard > 100
