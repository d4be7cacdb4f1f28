"""Model folders of format 1 open, pass their self-check and give the answers that they gave."""

import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.released.support import (
    FOLDERS,
    FORMATS,
    HERE,
    PICTURE,
    TASKS,
    as_released,
    assert_holds,
    decoded,
    run,
    run_json,
    shape,
)
from torchcrate.serving.folder import ModelFolder

NAMES = [f"{task}-{kind}" for task in TASKS for kind in FORMATS]
SMOKE = "torchcrate.serving.smoke"


@pytest.mark.parametrize("name", NAMES)
def test_it_opens_whole(name):
    folder = ModelFolder.open(FOLDERS / name)
    stored = json.loads((FOLDERS / name / "model.json").read_bytes())
    assert stored.pop("format_version") == 1
    assert_holds(json.loads(json.dumps(dataclasses.asdict(folder.info))), stored)
    assert folder.path == FOLDERS / name
    assert folder.model_file == folder.path / stored["file"]
    assert {folder.sample_file, folder.expected_file, folder.path / "model.json"} <= set(folder.companions)
    assert all(file.is_file() for file in folder.companions)
    assert ModelFolder.open(folder.model_file) == folder


@pytest.fixture(scope="module")
def outputs():
    jobs = {(name, "smoke"): [SMOKE, FOLDERS / name] for name in NAMES}
    for name in NAMES:
        jobs[name, "predict"] = ["torchcrate.builder.cli", "predict", FOLDERS / name, PICTURE]
    command = [sys.executable, HERE / "in_forks.py", next((FOLDERS / "raw-export").glob("*.pt2"))]
    lines = json.dumps(list(jobs.values()), default=str)
    done = subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=True)
    return dict(zip(jobs, json.loads(done.stdout), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_passes_its_self_check(name, outputs):
    status, output = outputs[name, "smoke"]
    assert status == 0, output
    verdict = json.loads(output.splitlines()[-1])
    assert verdict["passed"] is True
    assert verdict["device"] in ("cpu", "cuda")
    assert verdict["error"] <= verdict["tolerance"]
    report = json.loads((FOLDERS / name / "report.json").read_bytes())
    assert_holds(decoded(verdict["prediction"]), decoded(report["verification"]["prediction"]))
    as_released("smoke-cpu" if name.endswith("onnx") else "smoke-gpu", shape(verdict | {"prediction": {}}))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_gives_the_same_answer(name, outputs):
    status, output = outputs[name, "predict"]
    assert status == 0, output
    as_released(f"answer-{name.partition('-')[0]}", decoded(json.loads(output)))


@pytest.mark.slow
def test_a_changed_one_fails_its_self_check(tmp_path):
    folder = shutil.copytree(FOLDERS / "classification-onnx", tmp_path / "changed")
    with np.load(folder / "expected.npz") as stored:
        changed = {name: -stored[name] for name in stored.files}
    np.savez(folder / "expected.npz", **changed)
    done = subprocess.run([sys.executable, "-m", SMOKE, folder], capture_output=True, text=True)
    verdict = json.loads(done.stdout.splitlines()[-1])
    assert (done.returncode, verdict["passed"]) == (1, False)
    assert verdict["reason"]


@pytest.mark.slow
def test_predicts_json_and_its_options(tmp_path):
    told = run_json("predict", FOLDERS / "classification-onnx", PICTURE, "--top-k", "2")
    assert len(told["predictions"]) == 2
    as_released("predict", shape(told))
    (tmp_path / "bad.png").write_text("no picture")
    variables = {"FOLDER": FOLDERS / "detection-onnx", "MIN_SCORE": 1, "DRAW": "drawn"}
    said = run("predict", variables["FOLDER"], PICTURE, "bad.png", env=variables, status=2).stdout
    good, bad = map(json.loads, said.splitlines())
    assert (good["picture"], good["detections"]) == (str(PICTURE), [])
    assert {"picture", "error"} <= bad.keys()
    assert (tmp_path / "drawn" / PICTURE.name).is_file()
