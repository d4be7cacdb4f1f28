"""Other ways to install and run: a wheel, a git URL, Podman, a user who is not root, the Python API."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from uv import find_uv_bin

import torchcrate
from tests.image.support import SMALL, SMALL_TAG, build_small, needs_root, private_podman, small_cache
from tests.support import REFERENCE, REPOSITORY, TORCHCRATE
from torchcrate.builder import cache

pytestmark = pytest.mark.engine


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installs")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def clone(scratch):
    """The working tree, committed to a repository of its own."""
    folder = scratch / "clone"
    for name in run("git", "ls-files", "-co", "--exclude-standard", "-z", cwd=REPOSITORY).split("\0")[:-1]:
        if os.path.lexists(REPOSITORY / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name, follow_symlinks=False)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, scratch, clone):
    """Runs the `torchcrate` of a new environment, outside the checkout, and gives its JSON."""
    source = request.param
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", scratch / "dist", clone)
    url = next((scratch / "dist").glob("*.whl")).as_uri() if source == "wheel" else f"git+{clone.as_uri()}"
    venv = scratch / f"{source} énv"
    uv = (find_uv_bin(), "--cache-dir", scratch / "uv")
    run(*uv, "venv", "--python", sys.executable, venv)
    run(
        *(*uv, "pip", "install", "--python", venv, "--no-index", "--find-links", cache.folder("wheels")),
        *("--constraints", REPOSITORY / "requirements.lock", f"torchcrate[onnx] @ {url}"),
    )
    # Without its bytecode, each command would compile torch again.
    variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}

    def command(*words, **more):
        program = venv / "bin" / "torchcrate"
        return json.loads(run(program, *words, "--json", cwd=scratch, env=variables | more))

    return command


def test_a_new_environment_builds_the_same_image(small, scratch, installed):
    # The second reuses the export, to save a minute; its files still make the server's layer.
    if not (scratch / "cache").exists():
        small_cache(scratch / "cache", small)
    built = installed("image", *SMALL, "--tag", SMALL_TAG, TORCHCRATE_CACHE=str(scratch / "cache"))
    assert built["image_id"] == small["image_id"]


def test_a_new_environment_does_the_main_job(installed, discard):
    built = installed("image", "--model", "resnet50", "--tag", "test-installed")
    discard.append(built["image"])
    assert built["file"] == "resnet50_gpu_224_1.pt" and built["smoke"]["passed"]
    best = built["smoke"]["prediction"]["predictions"][:3]
    assert {item["label"]: item["score"] for item in best} == pytest.approx(REFERENCE, abs=0.005)


@needs_root
def test_podman_builds_both_ways(small, tmp_path):
    with private_podman() as podman:
        direct = build_small(tmp_path, env=podman.environment)
        by_engine = build_small(tmp_path, "--builder", "docker", "--tag", "engine", env=podman.environment)
        assert podman.client.api.containers(all=True) == []
    assert direct["smoke"]["passed"] and by_engine["smoke"]["passed"]
    assert direct["smoke"]["prediction"] == small["smoke"]["prediction"]


@needs_root
def test_a_user_who_is_not_root(small):
    with tempfile.TemporaryDirectory() as home:
        small_cache(Path(home, ".cache", "torchcrate"), small)
        run("chown", "-R", "12345", home)
        socket = Path(os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://"))
        # This Python may lie under root's home, so the user may read anything, and write only their own.
        become = ("setpriv", "--reuid=12345", "--regid=12345", f"--groups={socket.stat().st_gid}")
        reading = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
        variables = {k: v for k, v in os.environ.items() if k not in ("TORCHCRATE_CACHE", "XDG_CACHE_HOME")}
        words = ("image", *SMALL, "--tag", SMALL_TAG, "--json")
        built = run(*become, *reading, *TORCHCRATE, *words, cwd=home, env={**variables, "HOME": home})
    assert json.loads(built)["image_id"] == small["image_id"]


def test_the_python_api_takes_a_module_in_training(engine, small, tmp_path, discard):
    from tests.models.tiny import classifier

    module = classifier(seed=3).train()
    settings = {
        "name": "torchcrate-api",
        "image_size": 32,
        "device": "cpu",
        "format": "onnx",
        "out_dir": tmp_path,
    }
    image = torchcrate.build_image(module, **settings)
    discard.append(str(image.reference))
    assert engine.get("torchcrate-api:cpu-32-1-onnx")["Id"] == image.id
    assert image.smoke.passed and module.training
    assert torchcrate.export(module, **settings).artifact.is_file()
    with pytest.raises(torchcrate.InputError, match="Did you mean batch_size"):
        torchcrate.export(module, batchsize=2)
