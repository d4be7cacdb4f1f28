import pytest

from tests.image.support import TINY
from tests.support import REFERENCE, torchcrate_json
from torchcrate.builder.image.engine import containers
from torchcrate.builder.image.engine.docker_api import connect

pytestmark = [pytest.mark.gpu, pytest.mark.engine]


@pytest.mark.parametrize("format", ["torchscript", "onnx"])
def test_the_smoke_test_runs_on_the_gpu_through_the_engine(tmp_path, format):
    words = ("--model", "resnet50", "--format", format, "--require-gpu")
    smoke = torchcrate_json("image", *words, cwd=tmp_path)["smoke"]
    assert (smoke["passed"], smoke["device"]) == (True, "cuda")
    best = smoke["prediction"]["predictions"][:3]
    assert {item["label"]: item["score"] for item in best} == pytest.approx(REFERENCE, abs=0.005)


IN_THE_IMAGE = """
from pathlib import Path
from torchcrate.serving import runtimes
from torchcrate.serving.folder import ModelFolder

model = runtimes.load(ModelFolder.open(Path("/model")), "gpu")
def tf32():
    return model.model.session.get_provider_options()["CUDAExecutionProvider"]["use_tf32"]
with model.exact():
    print(tf32())
print(tf32(), model.healthy(), model.device_name, sep="\\n")
"""


def test_onnx_runtime_checks_without_tf32_and_does_not_serve_from_the_cpu(tmp_path):
    import torch

    image = torchcrate_json("image", "--model", TINY, "--image-size", "32", "--format", "onnx", cwd=tmp_path)
    engine = connect()
    gpus = {"device_requests": engine.gpu_requests()}
    said = containers.run(engine, image["image_id"], ["python3", "-c", IN_THE_IMAGE], **gpus)
    assert said.stdout.splitlines() == ["0", "1", "True", torch.cuda.get_device_name()], said.stderr
    hidden = ["env", "CUDA_VISIBLE_DEVICES=", "timeout", "120", "serve"]
    refused = containers.run(engine, image["image_id"], hidden, **gpus)
    assert refused.status == 1 and "No GPU can be used" in refused.stdout + refused.stderr
