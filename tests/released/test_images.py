"""What the commands and functions that build an image give, on one small real image."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import docker
import httpx
import pytest

import torchcrate
from tests.released.support import (
    FACTORY,
    PICTURE,
    as_released,
    attributes_as_released,
    run,
    run_json,
    shape,
    started,
)

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.usefixtures("same_folder")]
SETTINGS = {"image_size": 16, "format": "onnx", "device": "cpu", "tag": f"released-{os.getpid()}"}
WORDS = ["--model", FACTORY, *(f"--{key.replace('_', '-')}={value}" for key, value in SETTINGS.items())]
IMAGE = f"classification:{SETTINGS['tag']}"
# A base has a digest only if it was pulled.
OF_THIS_MACHINE = ("digest", "org.opencontainers.image.base.digest")


def portable(value):
    if isinstance(value, dict):
        return {key: portable(item) for key, item in value.items() if key not in OF_THIS_MACHINE}
    return value


@pytest.fixture(scope="module")
def api():
    api = docker.from_env().api
    yield api
    for image in api.images():
        for tag in image["RepoTags"] or []:
            if tag.endswith(IMAGE):
                with suppress(docker.errors.APIError):
                    api.remove_image(tag)


@cache
def build():
    return run_json("image", *WORDS)


@pytest.fixture
def built(api, same_folder):
    return build()


@pytest.fixture
def registry(tmp_path):
    if not shutil.which("docker-registry"):
        pytest.skip("docker-registry is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    config = {"version": "0.1", "http": {"addr": host}, "log": {"level": "error"}}
    config["storage"] = {"filesystem": {"rootdirectory": str(tmp_path / "storage")}}
    (file := tmp_path / "registry.yml").write_text(json.dumps(config))
    with subprocess.Popen(["docker-registry", "serve", file], stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    httpx.get(f"http://{host}/v2/", trust_env=False)
                    break
                time.sleep(0.05)
            yield host
        finally:
            process.terminate()


def test_image_and_smoke(built, api):
    assert built["image"] == IMAGE
    assert Path(built["artifact"]).parts[-2:] == (
        "classification_cpu_16_1_onnx",
        "classification_cpu_16_1.onnx",
    )
    as_released("image", portable(shape(built)))
    config = api.inspect_image(IMAGE)["Config"]
    found = {key: config[key] for key in ("Cmd", "User", "ExposedPorts")}
    found["Labels"] = portable(shape(config["Labels"]))
    found["model"] = shape(json.loads(config["Labels"]["dev.torchcrate.model"]))
    as_released("image-config", found)
    as_released("smoke-command", shape(run_json("smoke", IMAGE)))


def test_run(built, tmp_path):
    with started("run", *WORDS, "--port", "0", log=tmp_path / "log") as told:
        as_released("run", portable(shape(told)))
        answer = httpx.post(
            f"{told['url']}/predict", content=PICTURE.read_bytes(), trust_env=False, timeout=120
        )
    assert answer.json()["predictions"]


def test_save_and_lock(built):
    told = run_json("save", *WORDS)
    assert told["archive"] == "out/classification_cpu_16_1_onnx.tar"
    Path(told["archive"]).unlink()
    as_released("save", portable(shape(told)))
    told = run_json("lock", *WORDS)
    assert told["lock_file"] == "torchcrate.lock"
    Path("torchcrate.lock").unlink()
    first = {key: list(told[key].values()) for key in ("bases", "runtimes")}
    first["bases"] = list(map(portable, first["bases"]))
    as_released("lock", shape(told | first))


def test_push_and_inspect(built, registry):
    told = run_json("push", *WORDS, "--registry", f"{registry}/team")
    assert told["reference"].startswith(f"{registry}/team/classification@sha256:")
    assert told["tags"][0] == SETTINGS["tag"]
    assert told["tags"][1].startswith("cpu-16-1-onnx-")
    as_released("push", portable(shape(told)))
    found = run_json("inspect", told["reference"], "--remote")
    kinds = dict.fromkeys(sorted(item["artifactType"] for item in found.pop("referrers")), True)
    assert found["digest"] == told["reference"].partition("@")[2]
    as_released("inspect-remote", {**portable(shape(found)), "referrers": kinds})
    assert json.loads(run("inspect", told["reference"], "--sbom").stdout)["bomFormat"] == "CycloneDX"
    assert torchcrate.push(FACTORY, registry=f"{registry}/team", **SETTINGS) == told["reference"]


def test_build_image(built):
    image = torchcrate.build_image(FACTORY, **SETTINGS)
    assert (str(image.reference), image.id) == (IMAGE, built["image_id"])
    assert hasattr(image.base, "digest") and hasattr(image.reference, "digest")
    attributes_as_released("python-image", image, without=OF_THIS_MACHINE)


def test_doctor():
    as_released("doctor", shape(run_json("doctor", status=(0, 1))))
