"""A real server with several workers. What holds for one process must hold for them together."""

import asyncio
import os
import signal
import socket
import time
from contextlib import ExitStack

import httpx
import numpy as np
import psutil
import pytest
import uvloop
from PIL import Image

from tests.preprocessing.pictures import plain, saved
from tests.serving import folders, pressure
from tests.serving.folders import NAME, at_width, is_answer_to
from tests.serving.grpc_client import answers, connected, pictures
from tests.serving.process import PATIENCE, RIGGED, failure_of, finish, started, until
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.server.config import MIB, Config
from torchcrate.serving.server.http.uvicorn_server import HttpServer
from torchcrate.serving.server.ledger import Ledger
from torchcrate.serving.server.memory import ARENA_BYTES, worker_count
from torchcrate.serving.server.service import Service
from torchcrate.serving.server.workers.arena import Arena, shared_memory

COLOURS = [plain(name) for name in ("red", "green", "blue", "white", "black", "yellow", "cyan")]
RED = COLOURS[0]


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    settings = {"workers": 2, "max_queue": 7, "buffer_mb": 3, "grpc_port": 0, "upload_timeout": 600}
    with started(folder, tmp_path_factory.mktemp("workers"), RIGGED, **settings) as running:
        yield running


def workers_of(server):
    return psutil.Process(server.process.pid).children()


def worker_with(server, connection):
    port = connection.sock.getsockname()[1]

    def holders():
        return [
            worker
            for worker in workers_of(server)
            if any(one.raddr and one.raddr.port == port for one in worker.net_connections())
        ]

    return until(holders)[0]


def begin_on(server, worker, *arguments, **options):
    """Stopping the other workers leaves the connection to this one."""
    others = [other for other in workers_of(server) if other != worker]
    with ExitStack() as stack:
        for other in others:
            other.suspend()
            stack.callback(other.resume)
            until(lambda other=other: other.status() == psutil.STATUS_STOPPED)
        connection = server.begin(*arguments, **options)
        assert worker_with(server, connection) == worker
    return connection


def on_both(server, bodies):
    workers = workers_of(server)
    return [begin_on(server, workers[index % 2], body) for index, body in enumerate(bodies)]


def fresh(server, path):
    return httpx.get(server.url + path, trust_env=False, timeout=PATIENCE)


def test_workers_share_one_queue_and_fill_one_batch(server):
    def batches_of_four():
        return server.metric("torchcrate_batch_size_bucket", le="4.0") - server.metric(
            "torchcrate_batch_size_bucket", le="2.0"
        )

    def fills_a_batch():
        before = batches_of_four()
        with server.busy(RED) as first:
            sent = on_both(server, COLOURS[1:])  # three on each, so neither has four of its own
            server.wait_until_queued(7)
            assert [finish(one)[0] for one in on_both(server, [RED, RED])] == [429, 429]
        for picture, connection in zip(COLOURS, [first, *sent], strict=True):
            assert is_answer_to(picture, finish(connection)[1])
        return batches_of_four() == before + 1

    # A picture takes its place before it is decoded, so on a busy machine it can miss the batch.
    assert any(fills_a_batch() for _ in range(10))


def test_the_memory_budget_is_for_all_workers_together(server):
    one, other = workers_of(server)
    headers = {"Content-Length": str(2 * MIB + 1)}
    holding = begin_on(server, one, bytes(2 * MIB), headers=headers)
    until(lambda: server.metric("torchcrate_memory_used_bytes", share="buffer") == 2 * MIB)
    assert finish(begin_on(server, other, b"", headers=headers))[0] == 429
    holding.close()
    until(lambda: server.metric("torchcrate_memory_used_bytes") == 0)


def test_tensors_errors_and_grpc_cross_between_processes(server):
    def infer(batch):
        return server.http.post(f"/v2/models/{NAME}/infer", content=batch.tobytes(), headers=pressure.RAW)

    batch = np.random.default_rng(0).normal(size=(6, 3, 32, 32)).astype(np.float32)
    logits = np.frombuffer(infer(batch).content[-6 * 10 * 4 :], np.float32).reshape(6, 10)
    np.testing.assert_allclose(logits, folders.logits_of(batch), atol=1e-4)
    poisoned = infer(batch + folders.POISON)
    assert poisoned.status_code == 500 and "The model failed" in poisoned.json()["error"]
    with connected(server) as client:
        assert is_answer_to(RED, *answers(client.call(pictures(RED))))


def test_work_for_a_client_that_left_is_dropped(server):
    before = server.metric("torchcrate_batch_size_sum")
    with server.busy(RED) as first:
        leaving = server.begin(RED)
        server.wait_until_queued(2)
        leaving.close()
        server.wait_until_queued(1)
        for worker in workers_of(server):  # a scrape's message follows the one that cancels
            begin_on(server, worker, None, "/metrics", method="GET").getresponse().read()
    assert finish(first)[0] == 200 and server.metric("torchcrate_batch_size_sum") == before + 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_worker_that_ends_fails_only_its_own_requests_and_is_replaced(server, number):
    def metric(name, **labels):
        server.http.close()  # its connection may have been to that worker
        del server.http
        return server.metric(name, **labels)

    def answered():
        return metric("torchcrate_requests_total", route="/predict", status="200")

    count, restarts = answered(), metric("torchcrate_worker_restarts_total")
    doomed, spared = workers_of(server)
    (server.work / "hold-run").touch()
    own, other = on_both(server, COLOURS[:2])
    server.wait_until_queued(2)
    doomed.send_signal(number)
    if number == signal.SIGKILL:
        with pytest.raises(ConnectionError):
            finish(own)
        until(lambda: metric("torchcrate_queue_depth") == 1)
    (server.work / "hold-run").unlink()
    assert is_answer_to(COLOURS[1], finish(other)[1])
    if number == signal.SIGTERM:
        assert is_answer_to(RED, finish(own)[1])
    (new,) = until(lambda: set(workers_of(server)) - {doomed, spared})
    assert is_answer_to(RED, finish(begin_on(server, new, RED))[1])
    assert metric("torchcrate_worker_restarts_total") == restarts + 1
    until(lambda: answered() >= count + 2 + (number == signal.SIGTERM))
    assert metric("torchcrate_memory_used_bytes") == 0


def test_the_process_metrics_cover_the_workers(server):
    own = psutil.Process(server.process.pid).memory_info().rss
    theirs = sum(worker.memory_info().rss for worker in workers_of(server))
    assert server.metric("process_resident_memory_bytes") == pytest.approx(own + theirs, rel=0.1)


@pytest.mark.slow
def test_a_signal_to_every_process_drains_them_all(folder, tmp_path):
    with started(folder, tmp_path, RIGGED, workers=2, upload_timeout=600) as server:
        workers = workers_of(server)
        with server.busy(RED) as first:
            uploading = server.begin(RED[:20], headers={"Content-Length": str(len(RED))})
            sent = [first, *on_both(server, [RED] * 4)]
            server.wait_until_queued(5)
            for process in [server.process, *workers]:
                process.send_signal(signal.SIGTERM)
            server.wait_for("stopping")
            assert [fresh(server, path).status_code for path in ("/health/ready", "/health/live")] == [
                503,
                200,
            ]
            until(lambda: server.http.post("/predict", content=b"").status_code == 503)
        uploading.send(RED[20:])
        assert all(is_answer_to(RED, finish(one)[1]) for one in [*sent, uploading])
        assert server.process.wait(PATIENCE) == 0
    assert not any(worker.is_running() for worker in workers) and not server.events("worker ended")


@pytest.mark.slow
def test_a_lost_device_fails_every_workers_probes_and_they_end_with_the_model(folder, tmp_path):
    with started(folder, tmp_path, RIGGED, workers=2) as server:
        (tmp_path / "lose-device").touch()
        assert server.http.post("/predict", content=RED).status_code in (500, 503)
        workers = workers_of(server)
        assert [finish(begin_on(server, worker, b"", "/ping"))[0] for worker in workers] == [500, 500]
        server.process.kill()
        until(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers))


@pytest.mark.slow
def test_a_frozen_worker_is_replaced_and_a_frozen_model_fails_the_probes(folder, tmp_path):
    with started(folder, tmp_path, workers=2, inference_timeout=2, upload_timeout=600) as server:
        frozen, _ = workers_of(server)
        uploading = begin_on(server, frozen, bytes(1000), headers={"Content-Length": "2000"})
        until(lambda: 'share="buffer"} 1000.0' in fresh(server, "/metrics").text)
        frozen.suspend()
        assert "frozen for 2 s" in server.wait_for("worker ended")["reason"]
        with pytest.raises(ConnectionError):
            finish(uploading)
        assert server.metric("torchcrate_memory_used_bytes") == 0
        assert server.http.get("/health/live").status_code == 200
        server.process.send_signal(signal.SIGSTOP)
        try:
            until(lambda: server.http.get("/health/live").json()["status"] == "model hung")
        finally:
            server.process.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_a_hook_that_hangs_fails_what_waits_for_its_memory_in_another_worker(tmp_path):
    model = folders.hooked(tmp_path / "model", at_width(1000, "open('hangs', 'w'), time.sleep(600)"))
    large = saved(Image.new("RGB", (1000, 1000)))  # takes 20 MB to decode
    with started(model, tmp_path, workers=2, inference_timeout=3, decode_memory_mb=30) as server:
        one, other = workers_of(server)
        stuck = begin_on(server, one, large)
        until((tmp_path / "hangs").exists)
        waiting = begin_on(server, other, large)
        assert [finish(connection)[0] for connection in (stuck, waiting)] == [500, 503]


def test_a_worker_stops_while_it_is_taking_connections(folder):
    async def stop_amid_connections():
        service = Service(ModelFolder.open(folder).info, Config(), 1)
        with socket.create_server(("127.0.0.1", 0), backlog=200) as listener, ExitStack() as clients:
            for _ in range(200):
                clients.enter_context(socket.create_connection(listener.getsockname()))
            http = HttpServer(service, listener, shared=True)
            serving = asyncio.create_task(http.serve_clients())
            while not serving.done() and not http.has_clients():
                await asyncio.sleep(0)
            http.should_exit = True
            async with asyncio.timeout(20):
                while not serving.done():
                    time.sleep(0.005)  # a busy loop, so that connections are still waiting when it stops
                    await asyncio.sleep(0)
            await serving
        assert service.ledger.counts["connections"].total == 0

    uvloop.run(stop_amid_connections())


@pytest.mark.slow
def test_what_keeps_workers_from_starting_ends_the_server(folder, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        assert "GRPC_PORT" in failure_of(folder, tmp_path, workers=2, grpc_port=taken.getsockname()[1])
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages" / "grpc.py").write_text("import no_such_package")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "packages"), prepend=os.pathsep)
    assert "lock --refresh" in failure_of(folder, tmp_path, workers=2, grpc_port=0)


@pytest.mark.slow
def test_inputs_that_the_arena_cannot_hold_are_answered_too(tmp_path):
    side = 1024  # 12 MiB of floats
    with started(pressure.segmenter(tmp_path / "model", 2, side, 4), tmp_path, workers=2) as server:
        batch = np.random.default_rng(0).normal(size=(4, 3, side, side)).astype(np.float32)
        assert batch.nbytes > ARENA_BYTES
        response = server.http.post(f"/v2/models/{NAME}/infer", content=batch.tobytes(), headers=pressure.RAW)
    weights = np.random.default_rng(0).normal(size=(2, 3)).astype(np.float32)
    expected = np.einsum("oc,nchw->nohw", weights, batch)
    given = np.frombuffer(response.content[-expected.nbytes :], np.float32).reshape(expected.shape)
    assert np.abs(given - expected).max() < 1e-4


def test_a_slot_is_used_again_only_once_it_is_freed():
    arena = Arena(descriptor := shared_memory(ARENA_BYTES))
    reader = Arena(descriptor)
    os.close(descriptor)
    slots = [arena.put(np.full(ARENA_BYTES // 2 - 100, value, np.uint8)) for value in (1, 2, 3)]
    assert slots[2] is None and [set(reader.view(slot)[::999]) for slot in slots[:2]] == [{1}, {2}]
    arena.free(slots[0])
    assert arena.put(np.full(ARENA_BYTES // 2 - 100, 4, np.uint8)) == slots[0]
    assert [reader.view(slot)[-1] for slot in slots[:2]] == [4, 2]


def test_a_large_job_in_one_process_is_not_starved_by_another():
    descriptor = shared_memory(Ledger.size(2))
    one, other = (Ledger(2, number, descriptor) for number in (1, 2))
    os.close(descriptor)
    small, large = one.counts["scratch"], other.counts["scratch"]
    assert small.try_add_in_turn(10, 100) and not large.try_add_in_turn(95, 100)
    assert not small.try_add_in_turn(10, 100)
    small.add(-10)
    assert small.try_add_in_turn(5, 100)  # what the large one leaves need not wait for it to wake
    assert not small.try_add_in_turn(10, 100) and large.try_add_in_turn(95, 100)
    one.clear(2)  # as when that process is killed
    assert small.try_add_in_turn(95, 100)


@pytest.mark.parametrize(
    ("cpus", "gpu", "count"),
    [(1, True, 1), (2, True, 1), (4, True, 3), (96, True, 12), (8, False, 1), (32, False, 4)],
)
def test_the_default_follows_the_cpus_and_the_device(cpus, gpu, count):
    assert worker_count(Config(), cpus, gpu) == count
    assert worker_count(Config(workers=5), cpus, gpu) == 5
