import pytest

from tests.image.support import SMALL_TAG, build_small, remove
from torchcrate.builder.image.engine.docker_api import connect


@pytest.fixture(scope="session")
def engine():
    return connect()


@pytest.fixture(scope="session")
def small(engine, tmp_path_factory):
    """The --json of a small image: SqueezeNet on ONNX Runtime."""
    built = build_small(tmp_path_factory.mktemp("small"), "--tag", SMALL_TAG)
    yield built
    remove(engine, built["image"])


@pytest.fixture
def discard(engine):
    """Images added to this list are removed after the test."""
    images = []
    yield images
    remove(engine, *images)
