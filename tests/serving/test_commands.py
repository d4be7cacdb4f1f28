"""`torchcrate serve` and `torchcrate run`."""

import json
import signal
import socket

import docker
import httpx
import pytest

from tests.serving.process import PATIENCE, Server, started, until
from tests.support import CAT, REFERENCE, REPOSITORY, TORCHCRATE, free_port, torchcrate

SERVE = [*TORCHCRATE, "serve"]


@pytest.mark.slow
def test_serve_speeds_up_a_torchscript_model_and_answers_as_predict_does(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHCRATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HOST", "a-shells-own-variable")
    monkeypatch.setenv("PORT", str(port := free_port()))
    model = f"{REPOSITORY}/tests/models/tiny.py:classifier"
    file = torchcrate(
        "export", "--model", model, "--image-size=32", "--batch-size=2", cwd=tmp_path
    ).stdout.strip()
    expected = json.loads(torchcrate("predict", file, CAT, cwd=tmp_path).stdout)["predictions"]
    with started(file, tmp_path, [*SERVE, "--json"], host="", port="") as server:
        assert (server.wait_for("listening")["host"], server.port) == ("127.0.0.1", port)
        assert server.wait_for("ready")["speed_ups"].startswith("channels-last,freeze")
        answer = server.http.post("/predict", content=CAT.read_bytes()).json()["predictions"]
        assert answer == [{**item, "score": pytest.approx(item["score"], abs=1e-3)} for item in expected]
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0
    result = json.loads(server.output("stdout"))
    assert (result["url"], result["device"]) == (server.url, server.wait_for("ready")["device"])


@pytest.mark.slow
def test_bad_input_is_refused_before_any_slow_work(folder, tmp_path):
    assert "torchcrate export" in torchcrate("serve", tmp_path / "missing", status=2).stderr
    assert "0 to 65535" in torchcrate("serve", folder, "--port=http", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        variables = {"PORT": taken.getsockname()[1], "MODEL": "resnet50"}
        assert "in use" in torchcrate("run", env=variables, cwd=tmp_path, status=2).stderr


@pytest.mark.engine
def test_run_gives_the_reference_answer_and_leaves_no_container(tmp_path):
    engine, port = docker.from_env(), free_port()
    command = [*TORCHCRATE, "run", "--model=resnet50", "--tag=test-run", f"--port={port}"]
    server = Server(command, tmp_path, {"token": "s3cret"})
    try:
        url = until(
            lambda: server.output("stdout").strip() or server.process.poll() is not None, seconds=1500
        )
        assert url == f"http://127.0.0.1:{port}", server.output()
        (container,) = (c for c in engine.containers.list(ignore_removed=True) if str(port) in str(c.ports))
        assert container.ports == {"8080/tcp": [{"HostIp": "127.0.0.1", "HostPort": str(port)}]}
        assert container.attrs["HostConfig"]["ReadonlyRootfs"]

        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
            assert client.post("/predict", content=CAT.read_bytes()).status_code == 401
            client.headers["Authorization"] = "Bearer s3cret"
            answer = client.post("/predict?top_k=3", content=CAT.read_bytes()).json()
            assert "<canvas" in client.get("/").text
        assert {item["label"]: item["score"] for item in answer["predictions"]} == pytest.approx(
            REFERENCE, abs=0.005
        )
        assert f"on {server.wait_for('ready')['device_name']}" in server.output()

        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0
        assert server.events("request") and server.events("stopped")
        assert not engine.api.containers(all=True, filters={"id": container.id})
    finally:
        server.close()
        for image in engine.images.list("resnet50:test-run"):
            engine.images.remove(next(tag for tag in image.tags if tag.endswith(":test-run")))
