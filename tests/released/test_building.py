"""What the commands that need no engine print, and the stored files that they read."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.released.support import (
    FACTORY,
    FOLDERS,
    SCRIPTED,
    STORED,
    as_released,
    run,
    run_json,
    shape,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_engine")]
LOCK = json.loads((STORED / "torchcrate.lock").read_bytes())
SMALL = ("--model", FACTORY, "--image-size", "16", "--format", "onnx", "--device", "cpu")


def test_the_stored_settings_file_exports_what_it_did(users_files):
    shutil.copy(STORED / "torchcrate.yaml", ".")
    lines = [json.loads(line) for line in run("export", "--json").stdout.splitlines()]
    keys = ("artifact", "name", "file", "format", "method", "device", "precision", "batch_size", "task")
    found = [{key: told[key] for key in (*keys, "recipe", "weights")} for told in lines]
    as_released("settings-file", [*found, lines[0]["verification"]["prediction"]])
    as_released("export", shape(lines[0]))
    as_released("export", shape(json.loads(Path(lines[0]["artifact"]).with_name("report.json").read_bytes())))


def test_a_copy_of_the_released_template_renders_with_the_locked_base(tmp_path):
    variables = ["base", "install_python", "user", "port"]
    variables += [f"model.{key}" for key in ("name", "file", "format", "device", "precision", "batch_size")]
    variables += ["model.task", "model.recipe.size", "model.recipe.mean", "model.weights.sha256"]
    variables += ["model.method", "model.classes", "model.file_size > 0", "model.tolerances.cpu > 0"]
    notes = "".join(f"# {name} -> {{{{ {name} }}}}\n" for name in variables)
    Path("own.template").write_text((STORED / "Dockerfile.template").read_text() + notes)
    shutil.copy(STORED / "torchcrate.lock", ".")
    # A new cache remembers no base, so only the lock file can name this one.
    told = run_json(
        "render",
        "--model",
        SCRIPTED,
        "--template",
        "own.template",
        env={"TORCHCRATE_CACHE": tmp_path / "new"},
    )
    text = told["dockerfile"]
    assert f"FROM {LOCK['bases']['linux/amd64 default']['name']} AS base\n" in text
    assert re.search(r"(?m)^COPY layers/[\w-]+/ /$", text)
    found = {
        "variables": dict(re.findall(r"(?m)^# (.+) -> (.*)$", text)),
        "environment": dict(re.findall(r'(?m)^ENV (\w+)="(.*)"$', text)),
        "labels": dict.fromkeys(re.findall(r"(?m)^LABEL ([\w.-]+)=", text), True),
        "json": shape(told),
    }
    as_released("render", found)


@pytest.mark.parametrize(
    ("words", "package"), [(("--model", SCRIPTED), "torch"), (SMALL, "onnxruntime")], ids=["torch", "onnx"]
)
def test_the_locks_runtime_keys_are_found(words, package, tmp_path, same_folder):
    """The pin is changed to a version that cannot be had, so only a run that found it can name it."""
    lock = json.loads(json.dumps(LOCK))
    for wheel in (wheel for wheels in lock["runtimes"].values() for wheel in wheels):
        if wheel["name"] == package:
            wheel.update(version="0.0.1", file=wheel["file"].replace(wheel["version"], "0.0.1"))
    (tmp_path / "changed.lock").write_text(json.dumps(lock))
    (tmp_path / "index").mkdir()
    words += ("--image-python", "3.11", "--package-index", (tmp_path / "index").as_uri())
    words += ("--lock-file", tmp_path / "changed.lock", "--out-dir", tmp_path / "out")
    result = run("render", *words, "--context", tmp_path / "context", status=(1, 2))
    assert re.search(rf"{package}\W+0\.0\.1", result.stderr), result.stderr


def test_the_locks_weights_are_asked_for(tmp_path):
    ((repository, revision),) = LOCK["weights"].items()
    asked = []

    class EmptyHub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    shutil.copy(STORED / "torchcrate.lock", ".")
    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": 0}
        variables |= {"HF_HOME": "hub", "HF_HUB_CACHE": "hub", "TORCHCRATE_CACHE": tmp_path / "new"}
        try:
            words = ("--model", "resnet18", "--weights", f"hf:{repository}")
            run("export", *words, env=variables, status=(1, 2))
        finally:
            hub.shutdown()
    assert any(repository in path and revision in path for path in asked), asked


def test_compare():
    other = next((FOLDERS / "detection-torchscript").glob("*.pt"))
    told = run_json("compare", SCRIPTED, other, status=1)
    as_released("compare", told | {"a": None, "b": None})


def test_bench_and_tune():
    words = ("--model", FACTORY, "--image-size", "16", "--format", "torchscript", "--repeats", "1")
    as_released("bench", shape(run_json("bench", *words)))
    told = run_json("tune", *words, "--batch-size", "1", "--precision", "fp32", "--max-latency-ms", "60000")
    as_released("tune", shape(told | {"plot": None}))
    assert Path(told["json"]).parts[-2:] == ("classification_tune_16", "tune.json")
