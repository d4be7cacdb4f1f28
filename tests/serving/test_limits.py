import gzip
import select

import pytest

from tests.preprocessing.pictures import plain, png
from tests.serving.folders import is_answer_to
from tests.serving.process import RIGGED, finish, peak_memory, started, until
from torchcrate.serving.server.config import MIB

RED = plain("red")


@pytest.fixture(scope="module")
def small(folder, tmp_path_factory):
    limits = {"max_queue": 6, "max_body_mb": 1, "buffer_mb": 2, "decode_memory_mb": 8, "upload_timeout": 2}
    with started(folder, tmp_path_factory.mktemp("small"), RIGGED, **limits) as running:
        yield running


def head(length, *more):
    return "\r\n".join(
        ["POST /predict HTTP/1.1", "Host: x", f"Content-Length: {length}", *more, "", ""]
    ).encode()


def batches(server):
    return server.metric("torchcrate_batch_size_count"), server.metric("torchcrate_batch_size_sum")


def test_a_hundred_requests_queue_by_default_and_run_in_batches(server):
    pictures = [plain((n, 0, 255 - n)) for n in range(100)]
    runs, rows = batches(server)
    with server.busy(RED) as first:
        sent = list(map(server.begin, pictures))
        server.wait_until_queued(101)
        assert (
            server.http.get("/health/live").status_code == server.http.get("/health/ready").status_code == 200
        )
    assert finish(first)[0] == 200
    assert all(is_answer_to(picture, finish(one)[1]) for picture, one in zip(pictures, sent, strict=True))
    runs_now, rows_now = batches(server)
    assert rows_now - rows == 101 and runs_now - runs < 101
    assert server.metric("torchcrate_batch_size_bucket", le="4.0") == runs_now


def test_a_full_queue_answers_429_and_recovers(small):
    with small.busy(RED) as first:
        sent = [first, *(small.begin(RED) for _ in range(4))]
        small.wait_until_queued(5)
        assert small.http.post("/predict", files=[("f", RED)] * 2).status_code == 429
        sent.append(small.begin(RED))
        small.wait_until_queued(6)
        refused = small.http.post("/predict", content=RED)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert [finish(one)[0] for one in sent] == [200] * 6
    assert small.http.post("/predict", files=[("f", RED)] * 6).status_code == 200


@pytest.mark.parametrize("count", [7, 500])
def test_more_pictures_than_the_queue_holds(small, count):
    response = small.http.post("/predict", files=[("f", RED)] * count)
    assert response.status_code == 413 and "6 pictures" in response.json()["error"]


def test_work_for_clients_that_left_is_dropped(small):
    _, rows = batches(small)
    with small.busy(RED) as first:
        leaving = [small.begin(RED) for _ in range(3)]
        small.wait_until_queued(4)
        for connection in leaving:
            connection.close()
        small.wait_until_queued(1)
    assert finish(first)[0] == finish(small.begin(RED))[0] == 200
    assert batches(small)[1] - rows == 2
    assert small.metric("torchcrate_requests_total", status="499") >= 3


@pytest.mark.parametrize("expect", [[], ["Expect: 100-continue"]])
def test_a_large_body_is_refused_before_it_is_sent(server, expect):
    with server.connect() as connection:
        connection.sendall(head(64 * MIB + 1, *expect))
        assert connection.recv(999).startswith(b"HTTP/1.1 413")


def test_a_client_that_sends_it_all_first_still_sees_the_refusal(small):
    status, answer = finish(small.begin(bytes(20 * MIB), headers={"Connection": "close"}))
    assert status == 413 and "1 MiB" in answer["error"]


def test_bombs_are_refused_without_growing_memory(small):
    small.http.post("/predict", content=RED)
    before = peak_memory(small)
    inflating = gzip.compress(bytes(10 * MIB)) * 50
    assert finish(small.begin(inflating, headers={"Content-Encoding": "gzip"}))[0] == 413
    assert finish(small.begin(bytes(MIB) for _ in range(40)))[0] == 413
    for size, status, reason in [
        ((12_000, 12_000), 422, "51,000,000"),
        ((5000, 2), 422, "aspect"),
        ((4000, 3000), 413, "8 MiB"),
    ]:
        response = small.http.post("/predict", content=png(*size))
        assert response.status_code == status and reason in response.json()["error"]
    assert peak_memory(small) - before < 16 * MIB


def test_bodies_together_have_a_bound(small):
    large = RED.ljust(MIB - 1000, b"\0")
    with small.busy(large) as first:
        second = small.begin(large)
        small.wait_until_queued(2)
        assert finish(small.begin(large))[0] == 429
    assert finish(first)[0] == finish(second)[0] == finish(small.begin(large))[0] == 200


@pytest.mark.slow
def test_stalled_uploads_time_out_and_block_nobody(small):
    stalled = [small.connect() for _ in range(10)]
    for connection in stalled:
        connection.sendall(head(1000) + b"some")
    in_headers, trickling = small.connect(), small.connect()
    in_headers.sendall(b"POST /predict HTTP/1.1\r\nHost:")
    trickling.sendall(head(100_000))
    assert small.http.post("/predict", content=RED).status_code == 200
    until(lambda: select.select([trickling], [], [], 0.3)[0] or not trickling.send(b"."))
    for connection in [*stalled, trickling]:
        with connection:
            assert connection.recv(999).startswith(b"HTTP/1.1 408")
    with in_headers:
        assert in_headers.recv(999) == b""


def test_endless_headers_are_cut_off(server):
    with server.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET / HTTP/1.1\r\nLong: " + b"a" * 32 * MIB)
