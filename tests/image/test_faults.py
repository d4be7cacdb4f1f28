"""Each fault ends in a clear message or a recovery, and the next run succeeds."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.image.support import SMALL, build_small, needs_root, private_docker, small_cache
from tests.support import TORCHCRATE, torchcrate

pytestmark = [pytest.mark.engine, needs_root]
NAME = "torchcrate-faults"
WORDS = ("image", *SMALL, "--name", NAME)


@pytest.fixture(scope="module")
def daemon():
    with private_docker() as started:
        yield started


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def env(daemon, small, folder):
    return {**daemon.environment, "TORCHCRATE_CACHE": str(small_cache(folder / "cache", small))}


@pytest.fixture
def build(folder, env):
    return lambda *words: build_small(folder, "--name", NAME, *words, env=env)


def tags(daemon):
    return [tag for image in daemon.client.images.list() for tag in image.tags if NAME in tag]


def start_until(stage, folder, env, ready=lambda run: True):
    """A build that has just announced `stage`."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    run = subprocess.Popen(
        [*TORCHCRATE, *WORDS, "--verbose"], cwd=folder, env={**os.environ, **env}, **options
    )
    said = []
    while not (said and stage in said[-1]):
        said.append(run.stderr.readline())
        assert said[-1], f"it ended before {stage!r}: {''.join(said)}"
    while not ready(run):
        assert run.poll() is None
        time.sleep(0.01)
    return run


def has_child(run):
    return psutil.Process(run.pid).children()


def assert_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_ctrl_c_and_kills_at_each_stage(daemon, folder, env, build):
    def has_container(_):
        return daemon.client.api.containers()

    stages = [
        ("Running the eager model", has_child, signal.SIGINT),
        ("Running the eager model", has_child, signal.SIGKILL),
        ("Resolving", bool, signal.SIGKILL),
        ("Writing the wheels layer", bool, signal.SIGKILL),
        ("Compiling bytecode", has_container, signal.SIGINT),
        ("Compiling bytecode", has_container, signal.SIGKILL),
        ("layers into the engine", bool, signal.SIGKILL),
        ("smoke test", has_container, signal.SIGINT),
        ("smoke test", has_container, signal.SIGKILL),
    ]
    for stage, ready, how in stages:
        run = start_until(stage, folder, env, ready)
        children = psutil.Process(run.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the whole group; the kernel kills one process.
        (os.killpg if how == signal.SIGINT else os.kill)(run.pid, how)
        stdout, stderr = run.communicate()
        assert_gone(children)
        assert (stdout, tags(daemon)) == ("", []), stage
        assert not (folder / "out").exists()
        if how == signal.SIGINT:
            assert (run.returncode, "Traceback" in stderr) == (130, False), stderr
            assert daemon.client.api.containers(all=True) == []
    assert daemon.client.api.containers(all=True)
    assert build()["smoke"]["passed"]
    assert daemon.client.api.containers(all=True) == []


def test_an_image_deleted_behind_the_cache_is_built_again(daemon, build):
    first = build()
    daemon.client.images.remove(first["image"])
    assert build()["image_id"] == first["image_id"]
    assert tags(daemon) == [first["image"]]


def test_the_engine_stops_during_a_load(daemon, folder, env, build):
    daemon.client.images.remove(build()["image"])
    run = start_until("layers into the engine", folder, env)
    os.kill(run.pid, signal.SIGSTOP)
    daemon.stop()
    os.kill(run.pid, signal.SIGCONT)
    _, stderr = run.communicate()
    daemon.start()
    assert run.returncode == 1
    assert "engine" in stderr and "Traceback" not in stderr
    assert tags(daemon) == []
    assert build()["smoke"]["passed"]


def test_damage_to_every_cache_entry_and_output_is_mended(daemon, folder, build):
    first = build()
    daemon.client.images.remove(first["image"])
    artifact = folder / first["artifact"]
    good = artifact.read_bytes()
    (artifact.parent / "notes.txt").write_text("mine")
    for file in [artifact, *(folder / "cache").rglob("*")]:
        if file.is_file() and file.parent.name != "wheels" and file.suffix in (".tar", ".json", ".onnx"):
            os.truncate(file, file.stat().st_size // 2)
    assert build()["image_id"] == first["image_id"]
    assert artifact.read_bytes() == good
    assert (artifact.parent / "notes.txt").read_text() == "mine"


def test_three_builds_at_once(daemon, build):
    daemon.client.images.remove(build()["image"])
    with ThreadPoolExecutor(3) as pool:
        new = ("--batch-size", "2")
        same, again, other = pool.map(lambda words: build(*words), [new, new, ()])
    assert same["image_id"] == again["image_id"] != other["image_id"]
    assert sorted(tags(daemon)) == sorted([same["image"], other["image"]])


def test_a_warm_build_needs_no_network(daemon, folder, env, build):
    daemon.client.images.remove(build()["image"])
    command = ["unshare", "--net", *TORCHCRATE, *WORDS, "--json"]
    result = subprocess.run(command, cwd=folder, env={**os.environ, **env}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["smoke"]["passed"]


@pytest.mark.parametrize("place", ["out", "cache/layers"])
def test_a_full_disk(daemon, folder, env, build, place):
    daemon.client.images.remove(build()["image"])
    # The small disk exists only for this run.
    script = f'mount -t tmpfs -o size=64k none {place} && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, "sh", *TORCHCRATE, *WORDS]
    result = subprocess.run(command, cwd=folder, env={**os.environ, **env}, capture_output=True, text=True)
    assert result.returncode == 1
    assert (
        "disk" in result.stderr and "torchcrate clean" in result.stderr and "Traceback" not in result.stderr
    )
    assert f"{NAME}:cpu-32-1-onnx" not in tags(daemon)
    assert build()["smoke"]["passed"]


def test_clean_leaves_what_the_user_made(daemon, folder, env, build):
    built = build()
    daemon.client.images.get(built["image"]).tag("mine", "kept")
    torchcrate("clean", env=env)
    assert built["image"] in tags(daemon)
    assert not (folder / "cache" / "layers").exists()
    torchcrate("clean", "--all", env=env)
    assert [tag for image in daemon.client.images.list() for tag in image.tags if "base" not in tag] == [
        "mine:kept"
    ]
    assert (folder / built["artifact"]).is_file()
