import pytest

from tests.serving import folders
from tests.serving.process import RIGGED, started


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return folders.classifier(tmp_path_factory.mktemp("model") / "a folder é")


@pytest.fixture(scope="session")
def server(folder, tmp_path_factory):
    """With the default settings."""
    with started(folder, tmp_path_factory.mktemp("server"), RIGGED) as running:
        yield running


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    work = tmp_path_factory.mktemp("detector")
    with started(folders.detector(work / "model"), work) as running:
        yield running
