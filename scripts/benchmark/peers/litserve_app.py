"""LitServe."""
# mypy: disable-error-code="import-not-found,misc"

import os
from typing import Annotated, Any

import litserve
from fastapi import Body


class Api(litserve.LitAPI):
    def setup(self, device: str) -> None:
        from .classifier import Classifier  # here, so that only the workers import torchvision

        self.classifier = Classifier.from_environment()

    def decode_request(self, request: Annotated[bytes, Body()]) -> Any:
        return self.classifier.prepare(request)

    def batch(self, inputs: list[Any]) -> list[Any]:
        return inputs

    def predict(self, x: Any) -> Any:
        return self.classifier.predict(x) if isinstance(x, list) else self.classifier.predict([x])[0]


if __name__ == "__main__":
    batch = int(os.environ["PEER_BATCH"])
    api = Api(max_batch_size=batch, batch_timeout=int(os.environ["PEER_WAIT_MS"]) / 1000 if batch > 1 else 0)
    workers = int(os.environ["PEER_WORKERS"])
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=workers, timeout=False)
    server.run(
        "127.0.0.1",
        os.environ["PEER_PORT"],
        num_api_servers=1,
        log_level="warning",
        generate_client_file=False,
    )
