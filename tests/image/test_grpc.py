"""gRPC in a real container, and images that cannot speak it."""

import json

import grpc
import httpx
import pytest

from tests.image.support import SMALL, build_small
from tests.serving.grpc_client import Client, answers, pictures
from tests.serving.process import until
from tests.support import CAT, REPOSITORY, torchcrate
from torchcrate.builder.image.engine import containers
from torchcrate.builder.image.engine.docker_api import labels_of
from torchcrate.builder.image.metadata import GRPC_LABEL

pytestmark = pytest.mark.engine
SERVING = {"environment": {"TORCHCRATE_GRPC_PORT": "8081"}, "read_only": True, "tmpfs": {"/tmp": ""}}


@pytest.mark.parametrize("workers", ["1", "3"])
def test_a_container_answers_over_grpc_as_over_http(engine, small, tmp_path, workers):
    # No /tmp, and less /dev/shm than one input takes.
    environment = {**SERVING["environment"], "TORCHCRATE_WORKERS": workers}
    strict = {"environment": environment, "read_only": True, "shm_size": 4096, "cap_drop": ["ALL"]}
    assert "grpc" in torchcrate("manifests", "--image", small["image"], "--grpc", cwd=tmp_path).stdout
    ports = {f"{port}/tcp": ("127.0.0.1", None) for port in (8080, 8081)}
    with containers.created(engine, small["image_id"], ports=ports, **strict) as container:
        containers.start(container)
        until(lambda: b'"ready"' in container.logs() or b'"failed"' in container.logs())
        container.reload()
        assert container.status == "running", container.logs()
        over_http, over_grpc = (f"127.0.0.1:{container.ports[port][0]['HostPort']}" for port in ports)
        expected = httpx.post(f"http://{over_http}/predict", content=CAT.read_bytes(), trust_env=False).json()
        with grpc.insecure_channel(over_grpc, [("grpc.enable_http_proxy", 0)]) as channel:
            response = Client(channel).call(pictures(CAT.read_bytes(), model_name=small["name"]))
        assert expected["predictions"] and answers(response) == [expected]
        container.stop()
        assert container.wait()["StatusCode"] == 0


def test_a_released_lock_file_keeps_its_pins_and_its_image_says_that_it_has_no_grpc(
    engine, tmp_path, discard
):
    torchcrate("lock", *SMALL, cwd=tmp_path)
    released = json.loads((REPOSITORY / "tests/released/0.1.0/torchcrate.lock").read_bytes())["runtimes"]
    lock = json.loads((file := tmp_path / "torchcrate.lock").read_bytes())
    ((key, wheels),) = lock["runtimes"].items()
    # The released wheels are for one Python and machine.
    pinned = released.get(key) or [wheel for wheel in wheels if wheel["name"] != "grpcio"]
    file.write_text(json.dumps(lock | {"runtimes": {key: pinned}}))
    built = build_small(tmp_path, "--tag", "test-no-grpc")
    discard.append(built["image"])
    assert built["wheels"] == pinned and GRPC_LABEL not in labels_of(engine.get(built["image_id"]))
    outcome = containers.run(engine, built["image_id"], ["serve"], **SERVING)
    assert outcome.status == 1 and "torchcrate lock --refresh" in outcome.stderr
    refused = torchcrate("manifests", "--image", built["image"], "--grpc", cwd=tmp_path, status=2)
    assert "has no gRPC" in refused.stderr and not refused.stdout
