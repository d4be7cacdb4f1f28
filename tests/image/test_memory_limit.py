"""A real container under the memory limit that its manifests set."""

import http.client
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx
import pytest

from tests.image.support import remove
from tests.kubernetes.workloads import IMAGE
from tests.serving import pressure
from tests.serving.process import PATIENCE, until
from tests.support import torchcrate_json
from torchcrate.builder.image.engine import containers
from torchcrate.builder.image.engine.docker_api import labels_of
from torchcrate.builder.image.metadata import ModelFacts
from torchcrate.builder.kubernetes.resources import resources
from torchcrate.builder.kubernetes.workload import Workload
from torchcrate.builder.settings.deploy import DeploySettings

pytestmark = [pytest.mark.engine, pytest.mark.slow]

MODEL = """
import torch

def wide():
    torch.manual_seed(0)
    return torch.nn.Conv2d(3, {classes}, 1).eval()
"""


@contextmanager
def limited(engine, work, classes, batch_size):
    (work / "wide.py").write_text(MODEL.format(classes=classes))
    image = torchcrate_json(
        *("image", "--model", "wide.py:wide", "--format", "onnx", "--device", "cpu", "--image-size", 512),
        *("--batch-size", batch_size, "--tag", f"test-memory-{classes}"),
        cwd=work,
    )["image"]
    with ExitStack() as stack:
        stack.callback(remove, engine, image)
        facts = ModelFacts.from_labels(labels_of(engine.get(image)), image)
        assert facts.task == "segmentation"
        limit = resources(Workload("wide", IMAGE, facts, DeploySettings()))["limits"]["memory"][:-1]
        options = {"mem_limit": limit, "memswap_limit": limit, "ports": {"8080/tcp": ("127.0.0.1", None)}}
        container = stack.enter_context(
            containers.created(engine, image, **options, **containers.LOCKED_DOWN)
        )
        containers.start(container)
        until(lambda: b'"ready"' in container.logs())
        container.reload()
        url = f"http://127.0.0.1:{container.ports['8080/tcp'][0]['HostPort']}"
        # The large form takes a minute on two idle cores.
        client = stack.enter_context(httpx.Client(base_url=url, timeout=900, trust_env=False))
        yield client, facts.name
        assert client.get("/health/ready").status_code == 200
        print(limit, container.exec_run(["grep", "VmHWM", "/proc/1/status"]).output)


def test_a_form_of_128_photographs_to_150_classes(engine, tmp_path):
    with limited(engine, tmp_path, classes=150, batch_size=1) as (client, _):
        response = client.post("/predict", files=pressure.form(128, (1920, 1080)))
        pressure.assert_all_answered(response, 128, (1920, 1080))


def test_18_clients_that_never_read_a_full_batch(engine, tmp_path):
    batch = bytes(8 * 3 * 512 * 512 * 4)
    with limited(engine, tmp_path, classes=21, batch_size=8) as (client, name), ExitStack() as stack:
        path, statuses = f"/v2/models/{name}/infer", set()
        for _ in range(18):
            connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=PATIENCE)
            stack.enter_context(closing(connection)).request("POST", path, batch, pressure.RAW)
            statuses.add(stack.enter_context(connection.getresponse()).status)
        assert statuses == {200, 429}

        def answered():
            with suppress(httpx.HTTPStatusError):
                return client.post(path, content=batch, headers=pressure.RAW).raise_for_status()

        assert len(until(answered).content) > 8 * 21 * 512 * 512 * 4
