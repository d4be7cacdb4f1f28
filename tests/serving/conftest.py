import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serving import folders
from tests.serving.process import PATIENCE, RIGGED, started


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


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, its event loop keeps other tests from starting one."""
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "These tests need chromium on PATH."
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, request):
    """Fails the test on a script's error, a breach of the page's policy, or a request to any other host."""
    opened = browser.new_page(**getattr(request, "param", {}))
    errors, addresses = [], []
    opened.on("pageerror", lambda error: errors.append(error))
    opened.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
    opened.on("request", lambda request: addresses.append(request.url))
    yield opened
    opened.close()
    assert not errors and all(address.startswith("http://127.0.0.1:") for address in addresses)
