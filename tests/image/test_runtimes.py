"""The images for ONNX files on OpenVINO, and on ONNX Runtime's CUDA provider."""

import json

import httpx
import numpy as np
import pytest
import torch

from tests.image.support import SMALL_FACTORY, TINY, derive, remove, shell
from tests.models import tiny
from tests.serving.process import until
from tests.support import torchcrate, torchcrate_json
from torchcrate.builder.image.engine import containers

pytestmark = pytest.mark.engine
LIBRARY = "/opt/torchcrate"


def assert_answers_as_torch(engine, built, **options):
    batch = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    tensor = {"name": "input", "datatype": "FP32", "shape": batch.shape, "data": batch.flatten().tolist()}
    options |= {"ports": {"8080/tcp": ("127.0.0.1", None)}, "read_only": True, "tmpfs": {"/tmp": ""}}
    with containers.created(engine, built["image_id"], **options) as container:
        containers.start(container)
        until(lambda: b'"ready"' in container.logs() or b'"failed"' in container.logs())
        container.reload()
        assert container.status == "running", container.logs()
        url = f"http://127.0.0.1:{container.ports['8080/tcp'][0]['HostPort']}/v2/models/classifier/infer"
        answer = httpx.post(url, json={"inputs": [tensor]}, trust_env=False, timeout=60).json()
    expected = tiny.classifier()(batch).detach().flatten()
    np.testing.assert_allclose(answer["outputs"][0]["data"], expected, rtol=1e-5, atol=1e-5)


def test_an_openvino_image_answers_as_torch_does_and_holds_no_telemetry(engine, tmp_path, discard):
    torchcrate("lock", *SMALL_FACTORY, "--runtime", "openvino", cwd=tmp_path)
    built = torchcrate_json("image", *SMALL_FACTORY, "--runtime", "openvino", cwd=tmp_path)
    discard.append(built["image"])
    assert built["image"].endswith(":cpu-32-1-onnx-openvino")
    assert "telemetry" not in (tmp_path / "torchcrate.lock").read_text()
    held = set(shell(engine, built["image"], f"ls {LIBRARY}").split())
    assert "openvino" in held and not held & {"openvino_telemetry", "onnxruntime", "torch"}
    assert_answers_as_torch(engine, built)


@pytest.fixture(scope="module")
def cuda(engine, tmp_path_factory):
    words = ("--model", TINY, "--format", "onnx", "--image-size", "32")
    built = torchcrate_json("image", *words, cwd=tmp_path_factory.mktemp("cuda"))
    yield built
    remove(engine, built["image"])


def test_the_onnx_gpu_image_is_small_and_says_what_it_needs(engine, cuda):
    assert cuda["image"].endswith(":gpu-32-1-onnx") and cuda["size"] < 2.7e9
    wheels = {wheel["name"] for wheel in cuda["wheels"]}
    assert "onnxruntime-gpu" in wheels and not wheels & {"torch", "onnxruntime", "nvidia-cufft"}
    assert cuda["smoke"]["passed"] and cuda["smoke"]["libraries"] > 15
    found = torchcrate_json("inspect", cuda["image"])
    assert (found["cuda"], found["minimum_driver"]) == ("13.0", "580")
    assert "no B200" in found["gpu_generations"]
    assert_answers_as_torch(engine, cuda, environment={"TORCHCRATE_DEVICE": "cpu"})


def test_falling_back_to_the_cpu_fails_the_start(engine, cuda, discard):
    # A driver that opens and has none of CUDA's functions. ONNX Runtime logs that, and carries on.
    driver = "RUN install -D /usr/lib/*/libz.so.1 /usr/local/nvidia/lib/libcuda.so.1"
    discard.append(image := derive(engine, cuda["image"], driver))
    outcome = containers.run(engine, image, ["timeout", "120", "serve"], **containers.LOCKED_DOWN)
    assert outcome.status == 1 and "fell back to the CPU" in outcome.stdout + outcome.stderr


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ("nvidia/cudnn/lib/libcudnn_cnn.so.9", "libcudnn_cnn.so.9 is missing"),
        # With its wheel's list of files gone, only opening it can tell.
        ("nvidia/*/lib/libcurand.so* nvidia_curand-*", "libcurand.so.10: cannot open"),
    ],
)
def test_a_missing_library_fails_the_smoke_test(engine, cuda, discard, files, reason):
    discard.append(image := derive(engine, cuda["image"], f"RUN cd {LIBRARY} && rm -r {files}"))
    verdict = json.loads(torchcrate("smoke", image, "--json", status=1).stdout)["smoke"]
    assert not verdict["passed"] and reason in verdict["reason"]
