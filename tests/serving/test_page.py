"""The page at `/`, in a real browser: choosing pictures, failures, the token and the curl line."""

import json
import signal
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.preprocessing.pictures import cat, plain, saved
from tests.serving import folders
from tests.serving.browser import PHONE, choose, drop
from tests.serving.process import started, until

pytestmark = pytest.mark.slow

TOKEN = "s3cret"
PREFIX = "/team's/cats"


@pytest.fixture(scope="module")
def guarded(folder, tmp_path_factory):
    with started(folder, tmp_path_factory.mktemp("guarded"), token=TOKEN) as running:
        yield running


@pytest.fixture
def proxy(guarded):
    """Serves the guarded server under PREFIX, and refuses large bodies in HTML, as nginx does."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if not self.path.startswith(PREFIX) or len(body) > 100_000:
                return self.send_error(413 if body else 404)
            path = self.path.removeprefix(PREFIX) or "/"
            answer = guarded.http.request(self.command, path, content=body, headers=self.headers.items())
            self.send_response(answer.status_code)
            for header in answer.headers.items():
                self.send_header(*header)
            self.end_headers()
            return self.wfile.write(answer.content)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}{PREFIX}"
        running.shutdown()


def expect_answer(card, picture):
    scores = folders.scores_of(picture)
    best = scores.argsort()[:4:-1]
    expect(card.locator("li")).to_have_text([f"{folders.LABELS[index]}{scores[index]:.1%}" for index in best])


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def run_curl(line, work):
    (work / "picture.jpg").write_bytes(picture := saved(cat((90, 60)), "JPEG"))
    done = subprocess.run(f"{line} --noproxy '*'", shell=True, cwd=work, capture_output=True, check=True)
    assert folders.is_answer_to(picture, json.loads(done.stdout))


def test_each_dropped_picture_gets_its_own_answer(page, server):
    pictures = {"cat.png": saved(cat((90, 60))), "<i>red</i>": plain("red"), "blue.png": plain("blue")}
    page.goto(server.url)
    expect(page.locator("h1")).to_have_text(folders.NAME)
    bad, *cards = drop(page, {"notes.txt": b"no picture", **pictures})
    expect(page.locator("h3")).to_have_text(["notes.txt", *pictures])
    for card, picture in zip(cards, pictures.values(), strict=True):
        expect_answer(card, picture)
    reason = server.http.post("/predict", content=b"no picture").json()["error"]
    expect(bad.get_by_role("alert")).to_have_text(reason)
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("article")).to_have_count(0)


def test_pictures_past_the_limit_are_mentioned(page, server):
    page.goto(server.url)
    assert len(drop(page, {str(number): b"x" for number in range(52)})) == 50
    expect(page.locator("#left-out")).to_contain_text("first 50 of the 52")


def test_a_picture_that_the_browser_cannot_draw_gets_its_answer_and_labels_stay_text(page, server):
    pictures = (saved(cat((9, 9)).point(lambda _, level=level: level), "TIFF") for level in (0, 255))
    picture = max(pictures, key=lambda picture: folders.scores_of(picture)[9])
    page.goto(server.url)
    card = choose(page, picture)
    expect_answer(card, picture)
    expect(card).to_contain_text("<b>café</b>")
    expect(card).to_contain_text("cannot show the picture's format")


def test_a_paused_and_then_a_stopped_server(page, folder, tmp_path):
    picture, health = plain("red"), page.locator("#health")
    page.clock.install()
    with started(folder, tmp_path) as server:
        page.goto(server.url)
        expect(health).to_have_text("Ready on cpu")
        server.process.send_signal(signal.SIGSTOP)
        try:
            card = choose(page, picture, wait=False)
            page.clock.run_for(20_000)
            expect(card.get_by_role("alert")).to_contain_text("Timed out")
            expect(health).to_have_text("Not answering")
        finally:
            server.process.send_signal(signal.SIGCONT)
        card.get_by_role("button", name="Try again").click()
        expect_answer(card, picture)
        expect(health).to_have_text("Ready on cpu")
    expect(choose(page, picture).get_by_role("alert")).to_contain_text("Start the server")
    expect(health).to_have_text("Not reachable")


def test_a_slow_model_is_waited_for_but_not_for_ever(page, server):
    @contextmanager
    def probe():
        """Wait for the probe that the block starts, so that it cannot time out when the clock jumps."""
        page.evaluate("document.querySelector('#health')?.replaceChildren()")
        yield
        expect(page.locator("#health")).to_have_text("Ready on cpu")

    page.clock.install(time=0)
    page.clock.pause_at(3600)
    with probe():
        page.goto(server.url)
    with server.busy(plain("red")) as first:
        with probe():
            card = choose(page, plain("blue"), wait=False)
        server.wait_until_queued(2)
        with probe():
            page.clock.fast_forward(200_000)
        expect(card).to_contain_text("Waiting")
        page.clock.fast_forward(101_000)
        expect(card.get_by_role("alert")).to_contain_text("no answer in 300 seconds")
        first.close()
    until(lambda: not server.metric("torchcrate_queue_depth"))


def test_the_copied_curl_line_runs(page, server, tmp_path):
    page.context.grant_permissions(["clipboard-read"])
    page.goto(f"{server.url}/?from=mail#top")
    expect(page.locator("h1")).to_have_text(folders.NAME)
    page.get_by_role("button", name="Copy").click()
    line = page.evaluate("navigator.clipboard.readText()")
    assert "Authorization" not in line
    run_curl(line, tmp_path)


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_the_page_asks_for_the_token(page, guarded):
    response = page.goto(guarded.url)
    assert response.status == 401 and folders.NAME not in response.text()
    expect(page.get_by_role("button", name="Continue")).to_be_in_viewport(ratio=0.99)
    expect(page.locator("form")).to_contain_text("TORCHCRATE_TOKEN")
    expect(page.get_by_role("alert")).to_be_hidden()
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("refused")
    sign_in(page, TOKEN)
    expect(page.locator("h1")).to_have_text(folders.NAME)
    expect_answer(choose(page, plain("red")), plain("red"))
    with page.expect_download() as download:
        page.get_by_role("link", name="Metrics").click()
    assert "torchcrate_ready 1" in download.value.path().read_text()


@pytest.mark.parametrize("slash", ["", "/"])
def test_behind_a_proxy_with_a_prefix(page, proxy, tmp_path, slash):
    page.goto(proxy + slash)
    sign_in(page, TOKEN)
    expect(page.locator("h1")).to_have_text(folders.NAME)
    expect_answer(choose(page, plain("red")), plain("red"))
    expect(choose(page, bytes(100_001)).get_by_role("alert")).to_contain_text("proxy's limit")
    line = page.locator("#curl").text_content()
    assert TOKEN not in line
    run_curl(line.replace("TOKEN", TOKEN), tmp_path)


def test_only_the_pages_own_script_runs(page, server):
    policy = server.http.get("/").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    page.goto(server.url)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>markup</b>'")
