import json
import os
import shutil

import pytest

from tests.released.support import STORED
from tests.released.values import SETTINGS

OTHER_VARIABLES = ("MODEL_NAME", "PORT", "TOP_K", "MIN_SCORE", "DRAW", "IGNORE", "ARCHIVE", "MAX_LATENCY_MS")
KUBECONFIG = {"current-context": "here", "contexts": [{"name": "here"}, {"name": "there"}]}


@pytest.fixture(autouse=True, scope="module")
def plain_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            ours = name.startswith("TORCHCRATE_") and name != "TORCHCRATE_CACHE"
            if ours or name.lower() in SETTINGS or name in OTHER_VARIABLES:
                patch.delenv(name)
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def same_folder(empty_folder, tmp_path_factory, monkeypatch):
    """A factory's export is cached by the current folder, so the tests that share one share that."""
    folder = tmp_path_factory.getbasetemp() / "released"
    folder.mkdir(exist_ok=True)
    monkeypatch.chdir(folder)


@pytest.fixture
def no_engine(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "unix://no-engine.sock")


@pytest.fixture
def empty_cluster(tmp_path, monkeypatch):
    """A kubectl that finds nothing, so that `undeploy` only reads its settings and names its objects."""
    kubectl = tmp_path / "bin" / "kubectl"
    kubectl.parent.mkdir()
    kubectl.write_text(f"#!/bin/sh\ncase \"$*\" in *'config view'*) echo '{json.dumps(KUBECONFIG)}';; esac\n")
    kubectl.chmod(0o755)
    monkeypatch.setenv("PATH", f"{kubectl.parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def users_files(tmp_path):
    """The files that `values.SETTINGS` and the stored torchcrate.yaml name."""
    for name in ("best.pt", "ca.pem", "cosign.key"):
        (tmp_path / name).touch()
    (tmp_path / "labels.txt").write_text("ant\nbee\ncat\n")
    (tmp_path / "pictures" / "ant").mkdir(parents=True)
    for name in ("picture.png", "models.py"):
        shutil.copy(STORED.parent / name, tmp_path)
    shutil.copy(STORED / "Dockerfile.template", tmp_path / "own.template")
