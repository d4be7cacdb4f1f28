"""`simd-resize`, from the start-up check to the pixels."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import pytest

from tests.preprocessing.pictures import cat, saved
from tests.serving import folders
from torchcrate.preprocessing import simd_resize
from torchcrate.preprocessing.pipeline import prepare
from torchcrate.serving import runtimes
from torchcrate.serving.checks import selfcheck, simd, startup
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.predict.job import Job
from torchcrate.serving.predict.shard import Shard
from torchcrate.serving.runtimes.onnx_runtime import OnnxModel
from torchcrate.serving.server.config import Config
from torchcrate.serving.smoke import smoke_test

pytestmark = pytest.mark.skipif(
    simd_resize.library is None, reason="there is no SIMD library for this machine"
)
NAME = "simd-resize"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return ModelFolder.open(folders.classifier(tmp_path_factory.mktemp("simd") / "model"))


@pytest.fixture(scope="module")
def model(folder):
    return runtimes.load(folder, "cpu", 1)


@pytest.mark.parametrize(
    ("device", "wanted", "kept"),
    [("cpu", "default", ()), ("cpu", NAME, (NAME,)), ("cuda", "default", (NAME,)), ("cuda", "none", ())],
)
def test_it_is_the_default_only_on_a_gpu(model, folder, device, wanted, kept):
    assert startup.prove(replace(model, device=device), folder, [1], [wanted]).speed_ups == kept


@dataclass(frozen=True)
class Touchy(OnnxModel):
    """Magnifies any difference from the `usual` input."""

    usual: np.ndarray | None = None

    def run(self, batch):
        return super().run(batch + np.float32((batch != self.usual).any()))


def test_it_is_dropped_for_a_model_whose_answer_moves(model, folder, caplog):
    touchy = Touchy(**vars(model), usual=selfcheck.read_proof(folder)[0].array)
    with caplog.at_level(logging.WARNING):
        assert startup.prove(touchy, folder, [1], [NAME]).speed_ups == ()
    (record,) = caplog.records
    assert record.fields["speed_up"] == NAME
    assert "differ" in record.fields["reason"]


def test_it_is_not_offered_where_it_would_do_nothing(model, folder, caplog, monkeypatch):
    monkeypatch.setattr(simd_resize, "library", None)
    with caplog.at_level(logging.WARNING):
        assert startup.prove(model, folder, [1], [NAME]).speed_ups == ()
    assert [record.getMessage() for record in caplog.records] == ["speed-up not offered here"]


@pytest.mark.parametrize("wanted", ["default", NAME])
def test_predict_resizes_as_the_check_decided(folder, wanted):
    job = Job(folder, [], Shard.read(None, None, {}), Config.read({"TORCHCRATE_SPEED_UPS": wanted}))
    job.load("cpu")
    picture = saved(cat(), "BMP")
    exact = prepare(picture, folder.info.recipe, exact=True).array
    assert np.array_equal(job.predictor.preprocess(picture).array, exact) == (wanted == "default")
    assert np.array_equal(job.predictor.preprocess(picture, exact=True).array, exact)


def test_the_smoke_report_names_it(folder, monkeypatch):
    monkeypatch.setenv("TORCHCRATE_SPEED_UPS", NAME)
    report = smoke_test(folder.path)
    assert (report["passed"], report["speed_ups"]) == (True, NAME)


def test_a_sample_that_needs_no_resizing_still_shows_a_touchy_model(model, tmp_path):
    folder = ModelFolder.open(folders.classifier(tmp_path))
    folder.sample_file.write_bytes(saved(cat(folders.RECIPE.size)))
    assert simd.difference(model, folder, 1) is None
    enlarged = prepare(saved(cat(folders.RECIPE.size).resize((500, 375)), "BMP"), folders.RECIPE).array
    assert "differ" in simd.difference(Touchy(**vars(model), usual=enlarged), folder, 1)
