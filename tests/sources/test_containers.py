"""A fine-tuned checkpoint and a detector, through the command and a real engine."""

import os
import subprocess
import sys
from contextlib import suppress

import docker.errors
import pytest

from tests.support import REPOSITORY, torchcrate, torchcrate_json
from torchcrate.builder.image.engine.docker_api import connect

pytestmark = pytest.mark.engine


@pytest.fixture
def name():
    yield (name := f"test-{os.urandom(4).hex()}")
    client = connect().client
    for image in client.images.list(name):
        with suppress(docker.errors.APIError):
            client.images.remove(image.id, force=True, noprune=True)


def test_the_worked_example(name, tmp_path):
    subprocess.run([sys.executable, REPOSITORY / "examples" / "train.py", tmp_path], check=True)
    command = (
        f"image --model shufflenet_v2_x0_5 --name {name} --checkpoint last.ckpt --labels labels.txt "
        "--image-size 64 --resize 64 --mean 0.5 --std 0.5 --sample-image val/disc/0.png "
        "--validate val --min-accuracy 0.8"
    ).split()
    (tmp_path / "reversed.txt").write_text("triangle\nstripes\ndisc\n")
    refused = torchcrate(*command, "--labels", "reversed.txt", cwd=tmp_path, status=1)
    assert "below MIN_ACCURACY" in refused.stderr and not connect().client.images.list(name)

    built = torchcrate_json(*command, cwd=tmp_path)
    assert built["image"] == f"{name}:gpu-64-1" and built["smoke"]["passed"]
    found = torchcrate_json("predict", built["artifact"], "val/triangle/3.png", cwd=tmp_path)
    assert found["predictions"][0]["label"] == "triangle"
    assert "identical" in torchcrate("compare", "last.ckpt", built["artifact"], cwd=tmp_path).stdout


def test_a_detector(name, tmp_path):
    model = "fasterrcnn_mobilenet_v3_large_320_fpn"
    built = torchcrate_json("image", "--model", model, "--weights", "none", "--name", name, cwd=tmp_path)
    assert built["image"] == f"{name}:gpu-320-1" and built["smoke"]["passed"]
