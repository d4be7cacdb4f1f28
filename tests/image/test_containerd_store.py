"""Docker's containerd image store, in a real engine that has no network but its own loopback."""

import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.image.support import SMALL, build_small, needs_root, private_docker, small_cache
from tests.support import torchcrate
from torchcrate.builder import cache
from torchcrate.builder.image import build, final_stage, layers, tar
from torchcrate.builder.image.base import selection
from torchcrate.builder.image.engine import archive
from torchcrate.builder.image.engine.docker_api import Engine
from torchcrate.builder.image.metadata import MODEL_LABEL
from torchcrate.builder.image.types import Content
from torchcrate.builder.settings.image import ImageSettings
from torchcrate.serving.folder import ModelFolder

PROGRAMS = Path(sys.prefix) / "newer-docker"
FOLDER = Path(__file__).parent.parent / "fixtures" / "format-1"
OCI = "application/vnd.oci.image."
pytestmark = [
    pytest.mark.engine,
    needs_root,
    pytest.mark.skipif(not PROGRAMS.is_dir(), reason="`make test` could not fetch Docker 28.1 or later"),
]


@pytest.fixture(scope="module")
def daemon():
    with private_docker(PROGRAMS, '{"features": {"containerd-snapshotter": true}}') as started:
        yield started


@pytest.fixture(scope="module")
def store(daemon):
    return Engine(daemon.client)


@pytest.fixture(scope="module")
def below(engine):
    return archive.saved(engine, engine.get(selection.choose(engine, ImageSettings().base).reference)["Id"])


def content_with(below, folder, files, **changes):
    """`below` with a further layer for each file."""
    added = []
    for name, data in files.items():
        path = folder / f"{hashlib.sha256(data).hexdigest()}.tar"
        layers.write_hashed(tar.stream([tar.from_bytes(name, data)]), path)
        added.append(layers.layer_at(name, path))
    every = (*below.layers, *added)
    rootfs = {"type": "layers", "diff_ids": [layer.diff_id for layer in every]}
    config = {"architecture": "amd64", "os": "linux", "config": {}, "rootfs": rootfs, **changes}
    return Content(json.dumps(config).encode(), every)


def load_index(store, name, contents):
    """One image of several platforms, as a pull of each leaves it."""
    blobs = {}

    def blob(kind, data):
        blobs[digest := hashlib.sha256(data).hexdigest()] = data
        return {"mediaType": OCI + kind, "digest": f"sha256:{digest}", "size": len(data)}

    def document(kind, **fields):
        return blob(kind, json.dumps({"schemaVersion": 2, "mediaType": OCI + kind, **fields}).encode())

    parts = [
        document(
            "manifest.v1+json",
            config=blob("config.v1+json", content.config),
            layers=[blob("layer.v1.tar", layer.path.read_bytes()) for layer in content.layers],
        )
        | {"platform": {"os": "linux", "architecture": architecture}}
        for architecture, content in contents.items()
    ]
    index = document("index.v1+json", manifests=parts) | {"annotations": {"io.containerd.image.name": name}}
    files = {
        "oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
        "index.json": json.dumps({"schemaVersion": 2, "manifests": [index]}).encode(),
        **{f"blobs/sha256/{digest}": data for digest, data in blobs.items()},
    }
    store.load(tar.stream([tar.from_bytes(*file) for file in files.items()]))


def test_each_platform_of_one_base_is_inspected_run_and_saved(store, below, tmp_path, private_cache):
    # Both hold this machine's programs, so no emulation is needed. They differ in the name of their system.
    contents = {
        name: content_with(below, tmp_path, {"etc/os-release": f"ID={name}\n".encode()}, architecture=name)
        for name in ("amd64", "arm64")
    }
    load_index(store, name := "127.0.0.1:1/both:1", contents)
    for architecture, content in contents.items():
        settings = ImageSettings(base_image=name, platform=architecture)
        rendered = build.render(
            ModelFolder.open(FOLDER), settings, selection.choose(store, settings.base), store
        )
        stage = build.base_stage(store, rendered, settings)
        assert stage.distribution == f"{architecture}-"
        if architecture == "arm64":
            assert archive.saved(store, stage.id).config == contents["amd64"].config
            assert archive.saved(store.targeting(settings.platform), stage.id).config == content.config


def test_a_further_model_needs_room_for_its_own_layers_and_one_other(store, tmp_path, monkeypatch):
    runtime = {f"runtime-{number}": os.urandom(4_000_000) for number in range(5)}
    labelled = {"config": {"Labels": {MODEL_LABEL: "{}"}}}
    nothing = Content(b"", ())
    first, second = (
        content_with(nothing, tmp_path, {**runtime, "model": os.urandom(1_000_000)}, **labelled) for _ in "12"
    )
    asked = []
    monkeypatch.setattr(cache, "require_space", lambda path, size, *_: asked.append(round(size / 1e6)))

    def used():
        said = subprocess.run(["du", "-sb", store.data_folder], capture_output=True, text=True).stdout
        return int(said.split()[0]) / 1e6

    kept = []
    for content in (first, second):
        before = used()
        final_stage.load(store, content, "absent")
        kept.append(used() - before)
    assert asked == [42, 6]
    assert kept == pytest.approx([42, 2], abs=0.6)


@pytest.fixture
def registry(daemon, tmp_path):
    """A registry on the engine's own loopback."""
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "storage")}}
    config = {"version": "0.1", "storage": storage, "http": {"addr": "127.0.0.1:5000"}}
    (file := tmp_path / "registry.yml").write_text(json.dumps(config))
    command = ["nsenter", f"--target={daemon.process.pid}", "--net", "docker-registry", "serve", file]
    with (log := tmp_path / "registry.log").open("w") as out:
        server = subprocess.Popen(command, stdout=out, stderr=out, env={"PATH": os.environ["PATH"]})
    while "listening on" not in log.read_text():
        assert server.poll() is None, log.read_text()
        time.sleep(0.05)
    yield "127.0.0.1:5000"
    server.kill()
    server.wait()


def test_a_local_base_is_locked_by_digest_only_once_it_is_pushed(daemon, small, registry, tmp_path):
    env = {**daemon.environment, "TORCHCRATE_CACHE": small_cache(tmp_path / "cache", small)}
    name = f"{registry}/mine:1"
    daemon.client.images.get(f"{selection.KEPT_REPOSITORY}:{ImageSettings().base.python_version}-amd64").tag(
        name
    )
    words = ("--base-image", name)

    def locked():
        said = torchcrate("lock", *SMALL, *words, cwd=tmp_path, env=env).stderr
        [choice] = json.loads((tmp_path / "torchcrate.lock").read_text())["bases"].values()
        return choice["digest"], "is in no registry" in said

    assert locked() == (None, True)
    built = build_small(tmp_path, *words, env=env)
    assert built["smoke"]["passed"] and built["base"]["digest"] is None

    assert "digest" in daemon.client.api.push(name)
    [pushed] = (tmp_path / "storage").rglob("tags/1/current/link")
    (tmp_path / "torchcrate.lock").unlink()
    assert locked() == (pushed.read_text(), False)
