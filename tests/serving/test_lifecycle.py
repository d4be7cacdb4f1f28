import base64
import json
import signal
import socket
import sys

import numpy as np
import pytest

from tests.preprocessing.pictures import plain
from tests.serving import folders
from tests.serving.folders import NAME, is_answer_to
from tests.serving.process import PATIENCE, RIGGED, failure_of, finish, started, until

RED = plain("red")


def statuses(server, *paths):
    return [server.http.get(path).status_code for path in paths]


def test_it_listens_before_it_loads_and_is_ready_only_after_the_self_check(folder, tmp_path):
    for step in ("load", "run"):
        (tmp_path / f"hold-{step}").touch()
    with started(folder, tmp_path, RIGGED, wait=False) as server:
        for step in ("load", "run"):
            until((tmp_path / f"held-{step}").exists)
            assert statuses(server, "/health/live", "/v2/health/live", "/metrics") == [200] * 3
            assert statuses(server, "/health/ready", f"/v2/models/{NAME}/ready", "/ping") == [503, 503, 500]
            assert server.http.post("/predict", content=RED).status_code == 503
            (tmp_path / f"hold-{step}").unlink()
        assert server.wait_for("ready")["batch_sizes"] == [1, 2, 4]
        assert is_answer_to(RED, server.http.post("/predict", content=RED).json())


def test_sigterm_turns_unready_answers_what_was_accepted_and_exits_0(folder, tmp_path):
    with started(folder, tmp_path, RIGGED) as server:
        with server.busy(RED) as first:
            uploading = server.begin(RED[:20], headers={"Content-Length": str(len(RED))})
            as_json = b'{"image": "%b"}' % base64.b64encode(RED)
            sent = [first, *(server.begin(body) for body in [RED, RED, as_json] * 3)]
            server.wait_until_queued(10)
            server.process.send_signal(signal.SIGTERM)
            server.wait_for("stopping")
            assert statuses(server, "/health/ready", "/health/live") == [503, 200]
            assert server.http.get("/health/live").headers["Connection"] == "close"
            until(lambda: server.http.post("/predict", content=b"").status_code == 503)
        assert all(is_answer_to(RED, finish(one)[1]) for one in sent)
        uploading.send(RED[20:])
        assert is_answer_to(RED, finish(uploading)[1])
        assert server.process.wait(PATIENCE) == 0


def test_instances_run_side_by_side_and_drain(folder, tmp_path):
    blue = plain("blue")
    with started(folder, tmp_path, RIGGED, instances=2) as server:
        with server.busy(RED) as first:
            second = server.begin(blue)
            until(lambda: len(list(tmp_path.glob("thread-*-held-run"))) == 2)
            server.process.send_signal(signal.SIGTERM)
        assert is_answer_to(RED, finish(first)[1]) and is_answer_to(blue, finish(second)[1])
        assert server.process.wait(PATIENCE) == 0
    assert [entry["instances"] for entry in server.events("ready")] == [2]


@pytest.mark.slow
def test_sigterm_while_loading_exits_0(folder, tmp_path):
    (tmp_path / "hold-load").touch()
    with started(folder, tmp_path, RIGGED, wait=False) as server:
        until((tmp_path / "held-load").exists)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait(folder, tmp_path):
    with started(folder, tmp_path, RIGGED) as server, server.busy(RED):
        server.process.send_signal(signal.SIGINT)
        server.wait_for("stopping")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.slow
def test_a_lost_device_fails_liveness(folder, tmp_path):
    with started(folder, tmp_path, RIGGED) as server:
        (tmp_path / "lose-device").touch()
        assert server.http.post("/predict", content=RED).status_code in (500, 503)
        assert statuses(server, "/health/live", "/v2/health/live", "/health/ready") == [503] * 3
        assert server.process.poll() is None


@pytest.mark.slow
def test_a_hanging_model_fails_its_requests_and_the_probes(folder, tmp_path):
    with started(folder, tmp_path, RIGGED, inference_timeout=2) as server:
        with server.busy(RED) as first:
            waiting = [server.begin(RED) for _ in range(3)]
            until(lambda: statuses(server, "/health/live") == [503], 30)
            status, answer = finish(first)
            assert status == 500 and "TORCHCRATE_INFERENCE_TIMEOUT" in answer["error"]
            assert [finish(one)[0] for one in waiting] == [503] * 3
            assert statuses(server, "/v2/health/live", "/health/ready", "/ping") == [503, 503, 500]
            assert server.http.post("/predict", content=RED).status_code == 503
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(PATIENCE) == 0
        assert len(server.events("model hung")) == 1 and not server.events("drain timed out")


@pytest.mark.slow
def test_the_drain_ends_at_its_deadline(folder, tmp_path):
    with started(folder, tmp_path, RIGGED, drain_timeout=1, upload_timeout=600) as server:
        with server.busy(RED) as first:
            uploading = server.begin(RED[:20], headers={"Content-Length": str(len(RED))})
            second = server.begin(RED)
            until(lambda: server.metric("torchcrate_queue_depth") >= 2)
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(30) == 0
        assert [finish(one)[0] for one in (first, second)] == [503, 503]
        uploading.close()
        assert server.events("drain timed out") and "Traceback" not in server.output()


@pytest.mark.parametrize("instances", [1, 2])
def test_wrong_outputs_end_it_with_the_reason(tmp_path, instances):
    folder = folders.classifier(tmp_path / "model")
    np.savez(folder / "expected.npz", logits=np.ones(10, np.float32))
    assert "self-check failed" in failure_of(folder, tmp_path, instances=instances)


@pytest.mark.slow
def test_a_truncated_model_ends_it_with_the_reason(tmp_path):
    file = folders.classifier(tmp_path / "model") / "model.onnx"
    file.write_bytes(file.read_bytes()[:200])
    assert "Cannot load" in failure_of(file.parent, tmp_path)


@pytest.mark.slow
def test_a_gpu_model_never_falls_back_silently(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    folder = folders.classifier(tmp_path / "model", device="gpu")
    reason = failure_of(folder, tmp_path)
    assert "No GPU" in reason and "TORCHCRATE_DEVICE" in reason
    with started(folder, tmp_path, device="auto") as server:
        assert server.http.get("/health/ready").json()["device"] == "cpu"


def test_a_bad_variable_or_a_taken_port_ends_it_with_the_reason(folder, tmp_path):
    assert "TORCHCRATE_MAX_QUEUE='many'" in failure_of(folder, tmp_path, max_queue="many")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in failure_of(folder, tmp_path, port=taken.getsockname()[1])


@pytest.mark.slow
def test_the_reason_goes_into_the_termination_log(tmp_path):
    (tmp_path / "termination-log").touch()
    code = "from torchcrate.serving import main; main._TERMINATION_LOG = 'termination-log'; main.main()"
    reason = failure_of(tmp_path / "missing", tmp_path, command=[sys.executable, "-c", code])
    assert "model.json" in reason and (tmp_path / "termination-log").read_text() == reason


@pytest.mark.slow
def test_an_onnx_server_needs_no_torch_and_follows_its_cpus(folder, tmp_path):
    code = (
        "import os, sys; sys.modules['torch'] = None;"
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from torchcrate.serving.main import main; main()"
    )
    with started(folder, tmp_path, [sys.executable, "-c", code], log_level="warning") as server:
        assert is_answer_to(RED, server.http.post("/predict", content=RED).json())
    entries = list(map(json.loads, server.output().splitlines()))
    assert [entry["event"] for entry in entries] == ["listening", "ready", "stopping", "stopped"]
    assert entries[1]["threads"] == 1
