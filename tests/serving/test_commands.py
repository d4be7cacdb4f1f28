"""`torchcrate serve` and `torchcrate run`."""

import json
import signal
import socket
from contextlib import closing

import docker
import httpx
import numpy as np
import pytest

from tests.serving.process import PATIENCE, Server, started, until
from tests.support import CAT, REFERENCE, REPOSITORY, TORCHCRATE, free_port, torchcrate
from torchcrate.serving.folder import ModelFolder

SERVE = [*TORCHCRATE, "serve"]
IMAGE, RESNET = "resnet50:test-run", ["--model=resnet50", "--tag=test-run"]


@pytest.mark.slow
def test_serve_speeds_up_a_torchscript_model_and_keeps_its_answer(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHCRATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HOST", "a-shells-own-variable")
    monkeypatch.setenv("PORT", str(port := free_port()))
    model = f"{REPOSITORY}/tests/models/tiny.py:classifier"
    exported = torchcrate("export", "--model", model, "--image-size=32", "--batch-size=2", cwd=tmp_path)
    file = tmp_path / exported.stdout.strip()
    powers = np.exp(np.load(ModelFolder.open(file).expected_file)["logits"])
    with started(file, tmp_path, [*SERVE, "--json"], host="", port="") as server:
        assert (server.wait_for("listening")["host"], server.port) == ("127.0.0.1", port)
        assert server.wait_for("ready")["speed_ups"].startswith("channels-last,freeze")
        for item in server.http.post("/predict", content=CAT.read_bytes()).json()["predictions"]:
            assert item["score"] == pytest.approx(powers[item["index"]] / powers.sum(), abs=1e-3)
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


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """With the image that the tests below run."""
    torchcrate("image", *RESNET, cwd=tmp_path_factory.mktemp("image"))
    client = docker.from_env()
    yield client
    client.images.remove(IMAGE)


def assert_reference_answer(url, **headers):
    answer = httpx.post(
        f"{url}/predict?top_k=3", content=CAT.read_bytes(), headers=headers, timeout=PATIENCE, trust_env=False
    ).json()
    assert {item["label"]: item["score"] for item in answer["predictions"]} == pytest.approx(
        REFERENCE, abs=0.005
    )


@pytest.mark.engine
def test_run_gives_the_reference_answer_and_leaves_no_container(engine, tmp_path):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [*TORCHCRATE, "run", *RESNET, f"--port={port}"]
    with closing(Server(command, tmp_path, {})) as killed:
        killed.wait_for("listening")
        killed.process.kill()
    with closing(Server(command, tmp_path, {"token": "s3cret"})) as server:
        ready = server.wait_for("ready")
        assert until(lambda: server.output("stdout")) == f"{url}\n"
        assert f"on {ready['device_name']}" in server.output()
        (container,) = engine.api.containers(filters={"publish": str(port)})
        assert [(item["IP"], item["PublicPort"]) for item in container["Ports"]] == [("127.0.0.1", port)]

        assert_reference_answer(url, Authorization="Bearer s3cret")
        assert httpx.get(url, trust_env=False).status_code == 401
        assert 'type="file"' in httpx.get(url, auth=("", "s3cret"), trust_env=False).text

        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0
    assert server.events("request") and server.events("stopped")
    assert not engine.api.containers(all=True, filters={"id": container["Id"]})


@pytest.mark.engine
def test_the_image_serves_as_any_user_on_a_read_only_root_within_its_quota(engine):
    container = engine.containers.run(
        IMAGE,
        "serve",
        user="54321:54321",
        read_only=True,
        nano_cpus=1_500_000_000,
        environment={"TORCHCRATE_DEVICE": "cpu"},
        ports={"8080/tcp": ("127.0.0.1", port := free_port())},
        detach=True,
    )
    try:
        entries = map(json.loads, container.logs(stream=True, follow=True))
        assert next(entry for entry in entries if entry["event"] in ("ready", "failed")).get("threads") == 1
        assert_reference_answer(f"http://127.0.0.1:{port}")
        container.stop(timeout=PATIENCE)
        assert container.wait()["StatusCode"] == 0
    finally:
        container.remove(force=True)
