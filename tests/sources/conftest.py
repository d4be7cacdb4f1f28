import importlib
import logging

import pytest

from torchcrate.builder import worker


@pytest.fixture(autouse=True)
def own_cache(request, tmp_path_factory, monkeypatch):
    """Engine tests share the default cache, so that the runtime is built once."""
    if not request.node.get_closest_marker("engine"):
        monkeypatch.setenv("TORCHCRATE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a factory puts its folder on the path."""
    monkeypatch.syspath_prepend("")


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "torchcrate")
    return caplog


@pytest.fixture
def worker_here(monkeypatch):
    """Run a worker's function in this process, which has imported torch already."""

    def call(target, *arguments):
        module, _, function = target.partition(":")
        return getattr(importlib.import_module(module), function)(*arguments)

    monkeypatch.setattr(worker, "call", call)
