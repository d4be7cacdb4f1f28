"""The page at `/`, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.preprocessing.pictures import HEIC, cat, plain, saved
from tests.serving import folders
from tests.serving.process import PATIENCE, started

pytestmark = pytest.mark.slow

WHITE = [255, 255, 255]
DROP = """bytes => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped"));
    document.querySelector("#drop").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""
PIXEL = """(canvas, [x, y]) =>
    [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data].slice(0, 3)"""


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "These tests need chromium on PATH."
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """Fails the test on a script's error, or on a request to any other host."""
    opened = browser.new_page(http_credentials={"username": "", "password": "s3cret"})
    errors, addresses = [], []
    opened.on("pageerror", lambda error: errors.append(error))
    opened.on("request", lambda request: addresses.append(request.url))
    yield opened
    opened.close()
    assert not errors and all(address.startswith("http://127.0.0.1:") for address in addresses)


def choose(page, picture):
    page.set_input_files("#file", {"name": "chosen", "mimeType": "image/png", "buffer": picture})


def colour_at(page, x, y):
    return page.locator("canvas").evaluate(PIXEL, [x, y])


def test_a_dropped_picture_shows_its_predictions(page, server):
    picture = saved(cat((90, 60)))
    scores = folders.scores_of(picture)
    page.goto(server.url)
    expect(page.locator("h1")).to_have_text(folders.NAME)
    page.evaluate(DROP, list(picture))
    best = scores.argsort()[:4:-1]
    expect(page.locator("li")).to_have_text([f"{folders.LABELS[index]}{scores[index]:.1%}" for index in best])


def test_a_refusal_shows_its_reason_and_labels_stay_text(page, server):
    page.goto(server.url)
    choose(page, HEIC)
    expect(page.get_by_role("alert")).to_contain_text("HEIC")
    pictures = (saved(cat((9, 9)).point(lambda _, level=level: level), "TIFF") for level in (0, 255))
    choose(page, max(pictures, key=lambda picture: folders.scores_of(picture)[9]))
    expect(page.locator("ol")).to_contain_text("<b>café</b>")
    expect(page.locator("#note")).to_contain_text("cannot show")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_boxes_and_their_masks_are_drawn_in_place(page, detector):
    page.goto(detector.url)
    choose(page, plain("white", (400, 300)))
    expect(page.locator("li")).to_have_text(["class 190.0%"])
    edge, masked, unmasked, outside = (
        colour_at(page, *at) for at in [(0.75, 0.6), (0.6, 0.4), (0.6, 0.6), (0.1, 0.1)]
    )
    assert sum(edge) < sum(masked) < sum(WHITE) and unmasked == outside == WHITE
    page.locator("#threshold").fill("0.1")
    expect(page.locator("li")).to_have_count(2)
    assert colour_at(page, 0.1, 0.1) != WHITE


def test_a_segmenters_mask_is_drawn_behind_a_token(page, tmp_path):
    picture = cat((400, 300))
    picture.paste((200, 220, 200), (0, 0, 400, 300))
    picture.paste((200, 200, 220), (0, 0, 100, 300))
    with started(folders.segmenter(tmp_path / "model"), tmp_path, token="s3cret") as server:
        page.goto(server.url)
        choose(page, saved(picture))
        expect(page.locator("li span:first-child")).to_have_text(["green", "blue"])
        classes = server.http.post("/predict", content=saved(picture), auth=("", "s3cret")).json()["classes"]
    for item, x in zip(classes, (0.8, 0.1), strict=True):
        tint, beneath = bytes.fromhex(item["color"][1:]), picture.getpixel((400 * x, 150))
        blend = [0.55 * over + 0.45 * under for over, under in zip(tint, beneath, strict=True)]
        assert colour_at(page, x, 0.5) == pytest.approx(blend, abs=3)
