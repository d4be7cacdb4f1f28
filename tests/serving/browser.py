"""What the tests of the page do in a browser."""

from playwright.sync_api import expect

WHITE = [255, 255, 255]
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}

_DROP = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.querySelector("#drop").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""
_PIXEL = """(canvas, [x, y]) =>
    [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data].slice(0, 3)"""


def drop(page, pictures):
    """The cards of `pictures`, a dict from names to bytes, once each has its answer or its error."""
    page.evaluate(_DROP, [[name, list(data)] for name, data in pictures.items()])
    expect(page.locator("article[aria-busy=true]")).to_have_count(0)
    return page.locator("article").all()[: len(pictures)]


def choose(page, picture, wait=True):
    page.set_input_files("#file", {"name": "chosen", "mimeType": "image/png", "buffer": picture})
    card = page.locator("article").first
    expect(card).to_have_attribute("aria-busy", "false" if wait else "true")
    return card


def colour_at(card, x, y, canvas=0):
    return card.locator("canvas").nth(canvas).evaluate(_PIXEL, [x, y])
