"""TorchServe's handler. It is called once without requests as a worker starts."""

from functools import cache
from typing import Any

from .classifier import Classifier

_classifier = cache(Classifier.from_environment)


def handle(requests: list[dict[str, bytes]] | None, context: object) -> list[dict[str, Any]] | None:
    classifier = _classifier()
    if requests is None:
        return None
    return classifier.predict([classifier.prepare(request["body"]) for request in requests])
