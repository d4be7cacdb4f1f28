"""Real models from Hugging Face, asked over HTTP in their images, against transformers itself."""

import time
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import pytest
import torch
import transformers as t

import torchcrate
from tests.image.support import remove
from tests.sources import transformers_models as models
from tests.sources.transformers_models import opened
from tests.support import free_port
from torchcrate.builder.image.engine.docker_api import connect
from torchcrate.builder.image.local_server import server_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]
PHOTOGRAPHS = models.photographs()


@pytest.fixture
def answers(tmp_path, monkeypatch, workers_here):
    monkeypatch.chdir(tmp_path)

    def ask(repo, pictures, **query):
        image = torchcrate.build_image(f"hf:{repo}", format="onnx", device="cpu")
        assert set(image.export.folder.info.provenance.values()) == {"checked"}
        assert "transformers" not in image.export.folder.info.requires
        try:
            with client_of(image) as client:
                return [client.post("/predict", content=data, params=query).json() for data in pictures]
        finally:
            remove(connect(), str(image.reference))

    return ask


@contextmanager
def client_of(image):
    port = free_port()
    with (
        server_of(image, ("127.0.0.1", port), {}, require_gpu=False),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):
        for _ in range(1500):
            with suppress(httpx.TransportError):
                if client.get("/v2/health/ready").is_success:
                    break
            time.sleep(0.2)
        yield client


@pytest.mark.parametrize("repo", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_a_classifier(repo, answers):
    pipeline = t.pipeline("image-classification", repo, device="cpu")
    for answer, data in zip(answers(repo, PHOTOGRAPHS, top_k=1000), PHOTOGRAPHS, strict=True):
        models.assert_same_scores(answer["predictions"], pipeline(opened(data), top_k=1000), 0.01)


def test_dinov2(answers):
    repo = "facebook/dinov2-small"
    model, processor = t.AutoModel.from_pretrained(repo), t.AutoImageProcessor.from_pretrained(repo)
    for answer, data in zip(answers(repo, PHOTOGRAPHS), PHOTOGRAPHS, strict=True):
        with torch.no_grad():
            theirs = model(**processor(opened(data), return_tensors="pt")).pooler_output[0].numpy()
        ours = np.array(answer["embedding"])
        assert ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs) > 0.9995


def test_detr(answers):
    repo, tall_and_wide = "facebook/detr-resnet-50", PHOTOGRAPHS[:2]
    model = t.AutoModelForObjectDetection.from_pretrained(repo)
    processor = t.AutoImageProcessor.from_pretrained(repo)
    for answer, data in zip(answers(repo, tall_and_wide, min_score=0.9), tall_and_wide, strict=True):
        expected = models.detected(model, processor, opened(data), 0.9)
        models.assert_same_objects(answer["detections"], expected, 0.01, pixels=2)
