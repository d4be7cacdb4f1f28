"""BentoML. Its batching takes lists, so pictures arrive as a form."""
# mypy: disable-error-code="import-not-found,untyped-decorator"

import os
from pathlib import Path
from typing import Any

import bentoml

BATCH = int(os.environ["PEER_BATCH"])


@bentoml.service(
    workers=int(os.environ["PEER_WORKERS"]),
    traffic={"timeout": 300},
    metrics={"enabled": False},
    logging={"access": {"enabled": False}},
)
class Service:
    def __init__(self) -> None:
        from .classifier import Classifier  # here, so that only the workers import torch

        self.classifier = Classifier.from_environment()

    @bentoml.api(batchable=BATCH > 1, max_batch_size=max(BATCH, 2), max_latency_ms=300_000)
    def predict(self, pictures: list[Path]) -> list[dict[str, Any]]:
        return self.classifier.predict([self.classifier.prepare(path.read_bytes()) for path in pictures])
