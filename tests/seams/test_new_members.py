"""A new source, task and runtime are each one module and one registry line, in a copy of the package."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
from PIL import Image

from tests.support import REPOSITORY, TORCHCRATE, torchcrate, torchcrate_json

pytestmark = pytest.mark.slow

# The folder of each seam, the line that opens its registry, and the line to add.
MEMBERS = {
    "source": ("builder/sources", "SOURCES = (\n", '"torchcrate.builder.sources.toy:Toy",\n'),
    "task": ("serving/tasks", "TASKS = {\n", '"colour": "torchcrate.serving.tasks.toy:Colour",\n'),
    "runtime": (
        "serving/runtimes",
        'onnx_runtime:OnnxRuntime",\n',
        '"reference": "torchcrate.serving.runtimes.toy:Reference",\n',
    ),
}
SETTINGS = ("--model", "toy:2", "--format", "onnx", "--device", "cpu", "--runtime", "reference")
ORANGE = (255, 102, 0)
ANSWER = {"red": 2.0, "green": pytest.approx(0.8), "blue": 0.0}


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Where to run the changed torchcrate, as options for `torchcrate()`."""
    root = tmp_path_factory.mktemp("seams")
    package = root / "library" / "torchcrate"
    for part in ("builder", "serving", "preprocessing"):
        shutil.copytree(REPOSITORY / part, package / part)
    for name in ("__init__.py", "Dockerfile.template"):
        shutil.copy(REPOSITORY / name, package)
    for kind, (folder, after, line) in MEMBERS.items():
        shutil.copy(Path(__file__).with_name("toys") / f"{kind}.py", package / folder / "toy.py")
        registry = package / folder / "__init__.py"
        assert after in registry.read_text()
        registry.write_text(registry.read_text().replace(after, after + line))
    Image.new("RGB", (30, 20), ORANGE).save(root / "orange.png")
    return {"cwd": root, "env": {"PYTHONPATH": str(package.parent)}}


@pytest.fixture(scope="module")
def artifact(place):
    return torchcrate_json("export", *SETTINGS, **place)["artifact"]


def test_export_and_predict(place, artifact):
    assert Path(artifact).parent.name == "toy2_cpu_8_1_onnx_reference"
    predicted = torchcrate("predict", artifact, "orange.png", **place)
    assert json.loads(predicted.stdout) == ANSWER
    assert "NumPy" in predicted.stderr


def test_the_server_answers_and_describes_them(place, artifact):
    command = [*TORCHCRATE, "serve", artifact, "--port", "0"]
    environment = os.environ | place["env"]
    with subprocess.Popen(command, cwd=place["cwd"], env=environment, stdout=subprocess.PIPE) as server:
        try:
            with httpx.Client(base_url=server.stdout.readline().decode().strip(), timeout=60) as client:
                picture = (place["cwd"] / "orange.png").read_bytes()
                assert client.post("/predict", content=picture).json() == ANSWER
                assert client.get("/v2/models/toy2").json()["platform"] == "onnx_reference"
                schemas = client.get("/openapi.json").json()["components"]["schemas"]
                assert schemas["Prediction"]["required"] == ["red", "green", "blue"]
        finally:
            server.terminate()


@pytest.mark.engine
def test_the_image_holds_that_runtime_and_passes_its_smoke_test(place):
    built = torchcrate_json("image", *SETTINGS, **place)
    try:
        wheels = {wheel["name"] for wheel in built["wheels"]}
        assert "onnx" in wheels and not wheels & {"onnxruntime", "torch"}
        assert built["smoke"]["passed"] and built["smoke"]["device_name"] == "NumPy"
    finally:
        subprocess.run(["docker", "rmi", built["image"]], capture_output=True, check=False)
