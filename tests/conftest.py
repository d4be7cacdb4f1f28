import gc
import logging
import os
import signal

# Before any import: tests also use these libraries directly, and run earlier releases.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    # The other worker has the other core, and a thread that waits for it would spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import settings

from tests import schedule
from tests.support import call_here
from torchcrate.builder import worker
from torchcrate.builder.settings.resolve import GROUPS, fields_of

# A shell starts a background job with SIGINT ignored, and every program that a test starts would inherit
# that. A handler is not inherited, so with one here they get Ctrl-C as they do in a terminal.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=1500)
settings.load_profile(os.environ.get("TEST_PROFILE", "seeded"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make millions of objects that all stay, so the garbage collector need not search them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        schedule.arrange(items)


@pytest.fixture(autouse=True, scope="session")
def no_settings_from_the_shell():
    """`make test MODEL=x`, or a shell that exports TAG, must not change what the tests see."""
    for key in ["model_name", "config", *(key for group in GROUPS for key in fields_of(group))]:
        os.environ.pop(key.upper(), None)
        os.environ.pop(f"TORCHCRATE_{key.upper()}", None)
    os.environ.pop("TORCHCRATE_MAKE_ARGUMENTS", None)


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHCRATE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def workers_here(monkeypatch):
    monkeypatch.setattr(worker, "call", call_here)


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "torchcrate")
    return caplog
