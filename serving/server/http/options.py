"""The media type in which a client asks for an answer."""

from torchcrate.serving.server.options import number


def prefers_png(accept: str) -> bool:
    """Whether an Accept header ranks PNG above JSON. At equal weight, the more exact range wins."""
    weights = {}
    for offer in accept.lower().replace(" ", "").split(","):
        kind, *parameters = offer.split(";")
        weights[kind] = next((number(text[2:]) for text in parameters if text.startswith("q=")), 1.0)

    def rank(*ranges: str) -> tuple[float, int]:
        return next(((weights[kind], -index) for index, kind in enumerate(ranges) if kind in weights), (0, 0))

    png = rank("image/png", "image/*", "*/*")
    return png[0] > 0 and png > rank("application/json", "application/*", "*/*")
