"""The multilabel, embedding and image tasks, from the export to `predict`."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn

from tests.models import tiny
from torchcrate.builder.cli.predict import predict_command
from torchcrate.builder.errors import InputError
from torchcrate.builder.export.cached import export_module
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.serving import runtimes
from torchcrate.serving.checks import selfcheck
from torchcrate.serving.tasks import image, masks
from torchcrate.serving.tasks.summary import describe

pytestmark = pytest.mark.usefixtures("private_cache")
PIXELS = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
INPUT = torch.from_numpy(PIXELS).permute(2, 0, 1)[None] / 255


class Depth(nn.Module):
    def forward(self, x):
        return 10 + 3 * x[:, 0]


@pytest.fixture
def picture(tmp_path):
    Image.fromarray(PIXELS).save(file := tmp_path / "noise.png")
    return file


def checked(model, task):
    """The folder, and the summary's line for the self-check's answer."""
    settings = ModelSettings(task=task, image_size=32, fit="stretch", resize=32, mean=0, std=1, device="cpu")
    folder = (export := export_module(model, settings)).folder
    verdict = selfcheck.check(runtimes.load(folder, "cpu"), folder)
    assert verdict.passed, verdict.reason
    assert "png" not in verdict.prediction | export.report["prediction"]
    return folder, describe(verdict.prediction)


def predict(folder, *arguments):
    result = CliRunner().invoke(predict_command, list(map(str, (folder.path, *arguments))))
    return [json.loads(line) for line in result.stdout.splitlines()], result.exception


def test_multilabel(picture, tmp_path):
    folder, _ = checked(model := tiny.classifier(4), "multilabel")
    (answer,), _ = predict(folder, picture, "--draw", tmp_path / "drawn.png")
    scores = {item["index"]: item["score"] for item in answer["predictions"]}
    assert scores == pytest.approx(dict(enumerate(model(INPUT)[0].sigmoid().tolist())), abs=1e-5)
    assert Image.open(tmp_path / "drawn.png").tobytes() != PIXELS.tobytes()


def test_embedding(picture, tmp_path):
    folder, line = checked(model := tiny.embedder(), "embedding")
    assert line == "a vector of 8 values, with a length of 1"
    (answer,), _ = predict(folder, picture)
    assert answer == {"embedding": pytest.approx(model(INPUT)["embedding"][0].tolist(), abs=1e-5)}
    assert isinstance(predict(folder, picture, "--draw", tmp_path / "drawn.png")[1], InputError)


def test_a_saved_depth_map_keeps_its_values(picture, tmp_path):
    folder, line = checked(Depth(), "image")
    assert line.startswith("a 451x300 grey picture, resized from the model's 32x32, with values from 1")
    for _ in range(2):  # its own drawing may be replaced
        assert predict(folder, picture, "--draw", tmp_path / "drawn")[1] is None
    saved = Image.open(tmp_path / "drawn" / "noise.png")
    low, high = json.loads(saved.info["range"])
    np.testing.assert_allclose(low + np.asarray(saved) / 65535 * (high - low), Depth()(INPUT)[0], atol=1e-4)

    stored = json.loads(folder.answer_file.read_text())
    stored["answer"]["png"] = masks.encoded(masks.decoded(stored["answer"]["png"]).rotate(180))
    folder.answer_file.write_text(json.dumps(stored))
    assert "same pixels" in selfcheck.check(runtimes.load(folder, "cpu"), folder).reason


def test_an_enlarged_picture(picture, tmp_path, monkeypatch):
    folder, _ = checked(nn.Upsample(scale_factor=2), "image")
    predict(folder, picture, "--draw", tmp_path / "large.png")
    assert np.array_equal(Image.open(tmp_path / "large.png"), PIXELS.repeat(2, 0).repeat(2, 1))

    monkeypatch.setattr(image, "_MAX_ENLARGED_PIXELS", 1_000_000)
    Image.new("RGB", (600, 600)).save(tmp_path / "big.png")
    (big, small), error = predict(folder, tmp_path / "big.png", picture)
    assert "smaller picture" in big["error"] and small["size"] == [64, 64] and isinstance(error, InputError)
