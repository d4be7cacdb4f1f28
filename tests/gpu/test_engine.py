import pytest

from tests.support import REFERENCE, torchcrate_json

pytestmark = [pytest.mark.gpu, pytest.mark.engine]


def test_the_smoke_test_runs_on_the_gpu_through_the_engine(tmp_path):
    smoke = torchcrate_json("image", "--model", "resnet50", "--require-gpu", cwd=tmp_path)["smoke"]
    assert (smoke["passed"], smoke["device"]) == (True, "cuda")
    best = smoke["prediction"]["predictions"][:3]
    assert {item["label"]: item["score"] for item in best} == pytest.approx(REFERENCE, abs=0.005)
