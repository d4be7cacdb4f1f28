"""The commands that have code of their own for a GPU."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.gpu.support import DEVICE, REHEARSAL, device_name, exported
from tests.support import CAT, REPOSITORY, torchcrate_json

pytestmark = pytest.mark.gpu

TINY = ("--model", f"{REPOSITORY}/tests/models/tiny.py:classifier", "--image-size", 32, "--repeats", 2)
TINY += ("--format", "torchscript")


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("resnet18"))


def test_the_smoke_test(export):
    command = [sys.executable, "-m", "torchcrate.serving.smoke", export[0].path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    verdict = json.loads(done.stdout)
    assert (verdict["passed"], verdict["device"], verdict["device_name"]) == (True, DEVICE, device_name())


def test_predict_on_a_folder(export, tmp_path):
    folder, report = export
    shutil.copy(CAT, tmp_path)
    answer = torchcrate_json("predict", folder.path, tmp_path)
    best, expected = answer["predictions"][0], report["prediction"]["predictions"][0]
    assert (answer["device"], best["score"]) == (DEVICE, pytest.approx(expected["score"], rel=0.03))


def test_bench(tmp_path):
    results = torchcrate_json("bench", *TINY, cwd=tmp_path)["results"]
    assert {result["device"] for result in results} == {device_name()}
    assert all(bool(result["gpu_memory"]) != REHEARSAL for result in results)


def test_tune(tmp_path):
    found = torchcrate_json("tune", *TINY, "--batch-size", "1,2", "--precision", "fp16", cwd=tmp_path)
    assert found["device"] == device_name()
    assert [trial["dropped"] for trial in found["trials"]] == [None, None]
