import json
import subprocess
import sys

import pytest

from tests.support import REPOSITORY, free_port, torchcrate
from torchcrate.builder import cache

TINY = f"{REPOSITORY}/tests/models/tiny.py:classifier"


@pytest.fixture
def no_engine(tmp_path):
    return {"DOCKER_HOST": f"unix://{tmp_path}/none.sock"}


def test_help_lists_every_command_without_importing_torch_or_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "torchcrate.builder.cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"  {name} " in result.stdout for name in ("image", "push", "deploy", "tune", "doctor"))
    assert not {"torch", "numpy"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "MODEL"),
        (["--model", "resnet05"], "resnet50"),
        (["--model", "resnet50", "--cuda", "11.8"], "no build for CUDA 11.8"),
        (["--model", "resnet50", "--base-image", "x\nRUN touch /ran"], "BASE_IMAGE"),
        (["--model", "resnet50", "--sample-image", __file__], "no usable picture"),
        (["--model", "resnet50", "--out-dir", __file__], "is a file"),
        (["--model", "resnet50", "--batch-size", "1,2", "--tag", "v1"], "several variants"),
        (["--model", "resnet18,resnet50", "--name", "net"], "both be called"),
    ],
)
def test_bad_input_exits_2_with_no_traceback(tmp_path, no_engine, private_cache, words, said):
    result = torchcrate("image", *words, cwd=tmp_path, env=no_engine, status=2)
    assert said in result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout == ""


def test_doctor_without_an_engine_gives_the_remedy(private_cache):
    result = torchcrate("doctor", "--json", env={"DOCKER_HOST": f"tcp://127.0.0.1:{free_port()}"}, status=1)
    checks = {check["check"]: check for check in json.loads(result.stdout)["checks"]}
    assert checks["engine"]["status"] == "failed"
    assert "systemctl start docker" in checks["engine"]["remedy"]
    assert {"gpu", "disk"} <= set(checks)


def test_completion_offers_flags():
    assert "complete " in torchcrate("completion", "bash").stdout
    asked = {
        "_TORCHCRATE_COMPLETE": "bash_complete",
        "COMP_WORDS": "torchcrate image --batch",
        "COMP_CWORD": 2,
    }
    assert "--batch-size" in torchcrate(env=asked).stdout


def test_clean_frees_only_its_own_folders(private_cache, no_engine):
    (private_cache / "models").mkdir(parents=True)
    (private_cache / "models" / "mine.pt").write_text("precious")
    cache.remember("models", "key", 1)
    cache.remember("layers", "key", 1)
    assert "would be freed" in torchcrate("clean", "--dry-run", env=no_engine).stdout
    assert cache.recall("layers", "key") == 1
    torchcrate("clean", env=no_engine)
    assert not (private_cache / "layers").exists()
    assert (private_cache / "models" / "mine.pt").read_text() == "precious"


@pytest.mark.slow
def test_render_needs_no_engine(tmp_path, no_engine, private_cache):
    text = torchcrate("render", "--model", TINY, cwd=tmp_path, env=no_engine).stdout
    assert f"FROM python:3.{sys.version_info.minor}-slim AS base" in text
    assert "COPY layers/cuda-dnn/ /" in text
    assert "\nRUN" not in text
    own_base = torchcrate(
        "render", "--model", TINY, "--base-image", "ubuntu:24.04", cwd=tmp_path, env=no_engine
    )
    assert "RUN command -v python3" in own_base.stdout
    (tmp_path / "mine").write_text("FROM {{ bse }}")
    refused = torchcrate(
        "render", "--model", TINY, "--template", "mine", cwd=tmp_path, env=no_engine, status=2
    )
    assert "'bse' is undefined" in refused.stderr


@pytest.mark.slow
def test_a_matrix_goes_on_after_a_failure(tmp_path, private_cache):
    result = torchcrate("export", "--model", f"nosuchnet,{TINY}", "--json", cwd=tmp_path, status=None)
    failed, made = map(json.loads, result.stdout.splitlines())
    assert result.returncode != 0
    assert "nosuchnet" in failed["error"]
    assert (tmp_path / made["artifact"]).is_file()
    assert "FAILED" in result.stderr
