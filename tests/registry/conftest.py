import itertools
import os
import uuid

import pytest

from tests.registry.images import small_image
from tests.registry.proxy import Proxy, TokenService
from tests.registry.servers import docker_registry
from torchcrate.builder.registry import failures


@pytest.fixture(scope="session")
def open_registry(tmp_path_factory):
    with docker_registry(tmp_path_factory.mktemp("open")) as registry:
        yield registry


@pytest.fixture(scope="session")
def secured_registry(tmp_path_factory):
    with docker_registry(tmp_path_factory.mktemp("secured"), tls=True, password=True) as registry:
        yield registry


@pytest.fixture(scope="session")
def _token_servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    with (
        TokenService(folder).running() as tokens,
        docker_registry(folder, auth=tokens.configuration) as registry,
    ):
        yield tokens, registry


@pytest.fixture
def tokens(_token_servers):
    _token_servers[0].reset()
    return _token_servers[0]


@pytest.fixture
def proxy(open_registry):
    with Proxy(open_registry.host).running() as running:
        yield running


@pytest.fixture
def token_proxy(_token_servers):
    with Proxy(_token_servers[1].host).running() as running:
        yield running


@pytest.fixture
def team():
    """A path in the shared registries that no other test uses."""
    return f"team-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def image(proxy, team, tmp_path):
    return small_image(tmp_path, f"{proxy.host}/{team}/net")


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    """Call it to lose the cache."""
    numbers = itertools.count()
    return lambda: monkeypatch.setenv("TORCHCRATE_CACHE", str(tmp_path / f"cache-{next(numbers)}"))


@pytest.fixture
def home(tmp_path, monkeypatch, new_machine):
    """A user with no login, no certificates, no proxy and an empty cache, who does not wait between tries."""
    folder = tmp_path / "höme dir"
    (folder / "run").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder / "run"))
    for name in ("DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setattr(failures, "FIRST_PAUSE_SECONDS", 0.001)
    new_machine()
    return folder


@pytest.fixture
def config(home):
    (home / ".docker").mkdir(parents=True)
    return home / ".docker/config.json"


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """Installs docker-credential-test with the given shell script."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def install(script):
        (program := tmp_path / "docker-credential-test").write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    return install
