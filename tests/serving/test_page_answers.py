"""How the page draws each kind of answer, in a real browser."""

import io
import itertools
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.preprocessing.pictures import STORED_AS, cat, exif, plain, saved
from tests.serving import folders
from tests.serving.browser import PHONE, WHITE, choose, colour_at, drop
from tests.serving.process import started
from torchcrate.preprocessing.pipeline import prepare

pytestmark = pytest.mark.slow

CORNERS = [[0, 0, 9, 9], [391, 0, 400, 9], [0, 291, 9, 300], [391, 291, 400, 300]]
CROWD = [*CORNERS, *([120 + step, 90 + step, 280, 220] for step in range(4))]
FOUND = [{"index": at, "label": "traffic light", "score": 0.9, "box": box} for at, box in enumerate(CROWD)]
# What the hook returns, by the red of the picture's first pixel.
RESULTS = [
    {"size": [300, 400], "detections": FOUND},
    {"size": [150, 200], "detections": FOUND[:1]},
    {"verdict": "<b>keep</b>", "predictions": [{"label": "cat", "score": 0.25}]},
    {"error": "the user's own key", "predictions": ["cat"]},
    {"size": [300, 400], "png": "no picture"},
    ["<img src=x>", 1],
    "cat",
    0,
]
HOOKS = f"""
from PIL import ImageOps

def postprocess(answer, outputs, picture):
    red = picture.getpixel((0, 0))[0]
    return ImageOps.invert(picture) if red >= {len(RESULTS)} else {RESULTS!r}[red]
"""


@pytest.fixture(scope="module")
def hooked(tmp_path_factory):
    work = tmp_path_factory.mktemp("hooked")
    with started(folders.hooked(work / "model", HOOKS), work) as running:
        yield running


def hooked_picture(index):
    return plain((index, 255, 255), (400, 300))


def edges(locator):
    box = locator.bounding_box()
    return np.array([box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]])


def overlap(one, other):
    """How far two rectangles reach into each other. It is 0 where they touch, and less where they do not."""
    return min(np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2]))


def background(locator):
    return locator.evaluate("element => getComputedStyle(element).backgroundColor")


def test_boxes_and_their_masks_are_drawn_in_place(page, detector):
    page.goto(detector.url)
    card = choose(page, plain("white", (400, 300)))
    expect(card.locator("li")).to_have_text(["class 190.0%"])
    frame, box = edges(card.locator("canvas")), edges(card.locator(".box"))
    shares = (box.reshape(2, 2) - frame[:2]) / (frame[2:] - frame[:2])
    assert shares.ravel() == pytest.approx([0.25, 0.25, 0.75, 0.75], abs=0.005)
    masked, unmasked, outside = (colour_at(card, *at) for at in [(0.6, 0.4), (0.6, 0.6), (0.1, 0.1)])
    assert masked != WHITE and unmasked == outside == WHITE
    card.get_by_role("slider", name="Lowest score").focus()
    for _ in range(6):
        page.keyboard.press("ArrowLeft")
    expect(card.locator(".slider")).to_have_text("Lowest score 20%2 of 2 shown")
    assert colour_at(card, 0.1, 0.1) != WHITE
    swatches, tags = ([*map(background, card.locator(name).all())] for name in (".swatch", ".tag"))
    assert swatches == tags and len(set(swatches)) == 2


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_on_a_phone_the_answer_is_in_view_and_the_slider_takes_a_tap(page, detector):
    page.goto(detector.url)
    card = choose(page, saved(cat((300, 600))))
    for part in (card.locator("canvas"), card.locator("li"), slider := card.get_by_role("slider")):
        expect(part).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
    assert slider.bounding_box()["height"] >= 44  # WCAG 2.5.5
    slider.tap(position={"x": 10, "y": 4})
    expect(card.locator("li")).to_have_count(2)


@pytest.mark.parametrize("page", [{}, PHONE], indirect=True, ids=["desktop", "phone"])
def test_labels_stay_inside_the_picture_apart_and_at_their_boxes(page, hooked):
    page.goto(hooked.url)
    card = choose(page, hooked_picture(0))
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    frame, tags = edges(card.locator("canvas")), [edges(tag) for tag in card.locator(".tag:visible").all()]
    boxes = [edges(box) for box in reversed(card.locator(".box").all())]
    for tag, box in zip(tags, boxes, strict=True):
        assert all(tag[:2] >= frame[:2] - 0.5) and all(tag[2:] <= frame[2:] + 0.5)
        assert tag[3] - tag[1] >= 16 and overlap(tag, box) >= -1
    assert all(overlap(tag, box) <= 1 for tag, box in zip(tags, boxes[: len(CORNERS)], strict=False))
    assert len(tags) == len(CROWD) and all(overlap(*pair) <= 0 for pair in itertools.combinations(tags, 2))


@pytest.mark.parametrize("format", ["WEBP", "JPEG", "PNG", "AVIF"])
def test_a_rotated_picture_is_drawn_upright_as_the_server_sees_it(page, detector, format):
    upright = Image.new("RGB", (64, 40), "white")
    upright.paste("red", (0, 0, 32, 20))
    upright.paste("blue", (32, 0, 64, 20))
    files = {
        str(tag): saved(upright.transpose(turn), format, exif=exif(tag)) for tag, turn in STORED_AS.items()
    }
    if format in ("WEBP", "JPEG"):
        files["xmp"] = saved(upright.transpose(STORED_AS[3]), format, xmp=b'<x tiff:Orientation="3"/>')
    page.goto(detector.url)
    for card in drop(page, files):
        corners = [*colour_at(card, 0.1, 0.1), *colour_at(card, 0.9, 0.1), *colour_at(card, 0.1, 0.9)]
        assert corners == pytest.approx([255, 0, 0, 0, 0, 255, *WHITE], abs=30), card.inner_text()


def test_a_segmenters_mask_has_the_colours_of_its_legend(page, tmp_path):
    picture = Image.new("RGB", (400, 300), (200, 220, 200))
    picture.paste((200, 200, 220), (0, 0, 100, 300))
    with started(folders.segmenter(tmp_path / "model"), tmp_path) as server:
        page.goto(server.url)
        card = choose(page, saved(picture))
    expect(card.locator(".label")).to_have_text(["green", "blue"])
    for swatch, x in zip(card.locator(".swatch").all(), (0.8, 0.1), strict=True):
        tint = np.array(background(swatch)[4:-1].split(","), float)
        blend = 0.55 * tint + 0.45 * np.array(picture.getpixel((400 * x, 150)))
        assert colour_at(card, x, 0.5) == pytest.approx(blend, abs=3)


def logits_of(picture):
    return folders.logits_of(prepare(picture, folders.RECIPE).array)[0]


def test_independent_scores_that_may_go_on_past_the_list(page, tmp_path):
    picture = max(map(plain, ("black", "white")), key=lambda picture: sum(logits_of(picture) > 0))
    scores = np.sort(1 / (1 + np.exp(-logits_of(picture))))[:4:-1]
    with started(folders.classifier(tmp_path / "model", task="multilabel"), tmp_path) as server:
        page.goto(server.url)
        card = choose(page, picture)
    expect(card.locator(".score")).to_have_text([f"{score:.1%}" for score in scores])
    expect(card).to_contain_text("top_k")


def test_embeddings_are_compared_with_the_first(page, tmp_path):
    pictures = plain("red"), plain("orange")
    with started(folders.classifier(tmp_path / "model", task="embedding"), tmp_path) as server:
        page.goto(server.url)
        *_, card = (choose(page, picture) for picture in pictures)
    first, second = map(logits_of, pictures)
    length = np.linalg.norm(second)
    shown = [float(text) for text in card.locator("dd").all_inner_texts()]
    assert shown == pytest.approx([10, length, first @ second / np.linalg.norm(first) / length], abs=0.01)


def test_a_grey_answer_has_its_range_and_keeps_16_bits(page, tmp_path):
    picture = Image.fromarray(np.tile(np.arange(256, dtype=np.uint8), (64, 1)))
    with started(folders.depth_estimator(tmp_path / "model"), tmp_path) as server:
        page.goto(server.url)
        card = choose(page, saved(picture))
        answer = server.http.post("/predict", content=saved(picture)).json()
    expect(card.locator(".scale")).to_have_text("{:.4g}{:.4g}".format(*answer["range"]))
    greys = [colour_at(card, x, 0.5, canvas=1)[0] for x in (0, 0.5, 0.999)]
    assert greys == pytest.approx([0, 128, 255], abs=3)
    with page.expect_download() as download:
        card.get_by_role("link", name="Download", exact=True).click()
    assert Image.open(io.BytesIO(download.value.path().read_bytes())).mode == "I;16"


def test_whatever_a_hook_returns(page, hooked):
    page.goto(hooked.url)
    inverted, cropped, extended, *others = drop(
        page, {str(index): hooked_picture(index) for index in (255, *range(1, len(RESULTS)))}
    )
    assert colour_at(inverted, 0.5, 0.5) == WHITE and colour_at(inverted, 0.5, 0.5, canvas=1) == [0, 0, 0]
    expect(cropped).to_contain_text("drawn alone")
    assert colour_at(cropped, 0.5, 0.5) != [1, 255, 255]
    expect(extended.locator("li")).to_have_text(["cat25.0%"])
    assert json.loads(extended.locator("pre:visible").inner_text()) == {"verdict": "<b>keep</b>"}
    assert [json.loads(card.locator("pre").inner_text()) for card in others] == RESULTS[3:]
    expect(page.get_by_role("alert")).to_have_count(0)
