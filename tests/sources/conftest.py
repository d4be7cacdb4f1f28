import pytest


@pytest.fixture(autouse=True)
def own_cache(request, tmp_path_factory, monkeypatch):
    """Engine tests share the default cache, so that the runtime is built once."""
    if not request.node.get_closest_marker("engine"):
        monkeypatch.setenv("TORCHCRATE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a factory puts its folder on the path."""
    monkeypatch.syspath_prepend("")
