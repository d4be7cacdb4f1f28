"""`bench` and `tune` on a real model. Workers run in this process, but where their death is the subject."""

import json
import os
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

from tests.int8 import colours
from tests.support import REPOSITORY, TORCHCRATE, torchcrate_json
from torchcrate.builder import worker
from torchcrate.builder.cli.measure import bench_command, tune_command
from torchcrate.builder.errors import StepError
from torchcrate.builder.export.cached import export_model
from torchcrate.builder.measure import running, tune
from torchcrate.builder.measure.timing import Effort
from torchcrate.builder.settings.resolve import from_keywords
from torchcrate.serving.runtimes.pytorch.model import TorchModel

pytestmark = pytest.mark.slow

TINY = f"{REPOSITORY}/tests/models/tiny.py:classifier"
BRANCHING = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(3, 6)

    def forward(self, x):
        out = self.fc(x.mean((2, 3)))
        return out if bool(x.std() > 0) else -out
"""


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHCRATE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def in_process(workers_here, monkeypatch, tmp_path):
    monkeypatch.setattr(running.cpus, "limit_libraries", lambda _: None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folder(in_process):
    return export_model(from_keywords({"model": TINY, "image_size": 32}).model).folder


def invoke(command, *words, model=TINY):
    return CliRunner().invoke(command, [f"--model={model}", "--image-size=32", "--repeats=2", *words])


def test_bench_times_every_variant_on_the_same_input(in_process):
    result = invoke(bench_command, "--batch-size=2", "--json")
    found = json.loads(result.stdout)
    rows = {row["variant"]: row for row in found["results"]}
    served = ["torchscript, as served", "export", "export, as served"]
    assert list(rows) == ["eager", "traced", "scripted", *served, "onnx", "onnx on openvino"]
    formats = {"torchscript, as served": "torchscript", "export, as served": "export", "onnx": "onnx"}
    best = min([*formats, "onnx on openvino"], key=lambda name: rows[name]["timing"]["median_ms"])
    words = shlex.split(found["command"])
    assert f"FORMAT={formats.get(best, 'onnx')}" in words
    assert ("RUNTIME=openvino" in words, "DEVICE=cpu" in words) == ("openvino" in best, "onnx" in best)
    for row in rows.values():
        timing = row["timing"]
        assert timing["runs"] == 2
        assert timing["images_per_second"] == pytest.approx(2000 / timing["median_ms"])
        assert row["difference"] < 1e-4
        assert row["memory"] > 1e7
    assert result.stderr.count("The recipe is assumed") == 1


def test_bench_shows_what_a_lower_precision_costs(in_process):
    found = json.loads(invoke(bench_command, "--precision=bf16", "--format=torchscript", "--json").stdout)
    assert all(1e-4 < row["difference"] < 1e-1 for row in found["results"])


def test_bench_leaves_out_a_format_that_cannot_express_the_model(in_process, tmp_path):
    (tmp_path / "branching.py").write_text(BRANCHING)
    result = invoke(bench_command, "--format=torchscript,export", model="branching.py:Net")
    assert result.exit_code == 0
    assert "\nscripted " in result.stdout
    assert "export: left out. FORMAT=export cannot express this model" in result.stdout


def test_tune_recommends_a_verified_export_and_writes_json_and_a_plot(in_process):
    words = ["--batch-size=4,1", "--format=torchscript", "--max-latency-ms=1e6"]
    result = invoke(tune_command, *words)
    found = json.loads(Path("out/classifier_tune_32/tune.json").read_text())
    tried = [(trial["precision"], trial["batch_size"]) for trial in found["trials"]]
    assert tried == [("fp32", 1), ("fp32", 4), ("bf16", 1), ("bf16", 4)]
    assert found["best"] == max(found["trials"], key=lambda trial: trial["timing"]["images_per_second"])
    assert result.stdout.splitlines()[-1] == found["command"]
    assert f"BATCH_SIZE={found['best']['batch_size']}" in shlex.split(found["command"])
    assert Path(found["artifact"]).name == f"classifier_gpu_32_{found['best']['batch_size']}.pt"
    assert Path(found["artifact"]).is_file()
    with Image.open(found["plot"]) as plot:
        assert plot.format == "PNG"


def test_tune_tries_each_runtime_and_names_the_winners(in_process):
    words = ["--batch-size=1", "--runtime=openvino,onnxruntime", "--max-latency-ms=1e6", "--json"]
    found = json.loads(invoke(tune_command, *words).stdout)
    assert [(trial["format"], trial["runtime"], trial["dropped"]) for trial in found["trials"]] == [
        ("onnx", None, None),
        ("onnx", "openvino", None),
    ]
    winner = found["best"]["runtime"] or "onnxruntime"
    # Only the CPU was timed, although ONNX Runtime also has a gpu image.
    assert {f"RUNTIME={winner}", "FORMAT=onnx", "DEVICE=cpu"} <= set(shlex.split(found["command"]))
    assert Path(found["artifact"]).parent.name.endswith("_openvino") == (winner == "openvino")


def test_with_pictures_to_calibrate_on_int8_is_measured_too(in_process, tmp_path, caplog):
    caplog.set_level("INFO", "torchcrate")
    words = [f"--calibrate={colours.pictures(tmp_path / 'photos')}", "--runtime=openvino", "--json"]
    model = f"{colours.__file__}:model"
    timed = json.loads(invoke(bench_command, *words, "--precision=int8", model=model).stdout)
    eager, quantised = timed["results"]
    assert eager["difference"] < 1e-4 < quantised["difference"] < 1e-1
    assert {"PRECISION=int8", "RUNTIME=openvino", "DEVICE=cpu"} <= set(shlex.split(timed["command"]))
    tuned = json.loads(invoke(tune_command, *words, "--batch-size=1", model=model).stdout)
    assert [trial["precision"] for trial in tuned["trials"] if trial["timing"]] == ["fp32", "int8"]
    sweep = caplog.text.partition("Verifying onnx on openvino")[0]
    assert "Timing onnx on openvino, int8" in sweep and "CALIBRATE is not used" not in sweep
    assert ("60 of 60 confident" in caplog.text) == (tuned["best"]["precision"] == "int8")


def test_tune_fails_when_nothing_is_fast_enough_and_drops_what_cannot_be_exported(in_process):
    words = ["--batch-size=1,2", "--format=torchscript", "--device=cpu", "--precision=fp32,fp16"]
    result = invoke(tune_command, *words, "--max-latency-ms=1e-9", "--json")
    assert isinstance(result.exception, StepError)
    found = json.loads(result.stdout)
    reasons = [trial["dropped"] for trial in found["trials"]]
    assert reasons[:2] == ["over the latency limit", "not tried: batch 1 is too slow"]
    assert all("does not go with DEVICE=cpu" in reason for reason in reasons[2:])
    assert found["command"] is None


def test_tune_runs_a_factory_once_for_its_first_format(in_process, monkeypatch):
    exported, call = [], worker.call

    def recording(target, *arguments):
        if target.endswith(":from_settings"):
            exported.append(arguments[0].batch_size)
        return call(target, *arguments)

    monkeypatch.setattr(worker, "call", recording)
    words = ["--batch-size=2", "--format=torchscript", "--precision=fp32", "--max-latency-ms=1e6"]
    assert invoke(tune_command, *words).exit_code == 0
    assert exported == [1, 2]  # for the sweep, and then the winner


def sweep(folder, *sizes):
    trials = tune._sweep(folder, [tune.Trial("torchscript", "fp32", size) for size in sizes], 1e9, Effort(1))
    return [trial.dropped for trial in trials]


def test_a_batch_that_runs_out_of_memory_ends_its_sweep(folder):
    assert sweep(folder, 1, 2**40, 2**41) == [None, "out of memory", f"not tried: batch {2**40} failed"]


def test_a_batch_with_wrong_answers_is_dropped(folder, monkeypatch):
    run = TorchModel.run
    monkeypatch.setattr(
        TorchModel, "run", lambda self, batch: run(self, -batch if len(batch) == 2 else batch)
    )
    first, second, third = sweep(folder, 1, 2, 4)
    assert first is third is None
    assert "self-check failed" in second


def test_a_killed_worker_keeps_what_it_had_measured(folder, monkeypatch):
    def killed(target, folder, sizes, *rest):
        running.sweep(folder, sizes[:1], *rest)
        raise worker._death(-9, "")

    monkeypatch.setattr(worker, "call", killed)
    assert sweep(folder, 1, 2, 4) == [None, "out of memory", "not tried: batch 2 failed"]


def test_an_onnx_model_is_measured_in_a_worker_without_torch(in_process, monkeypatch):
    settings = from_keywords(
        {"model": TINY, "image_size": 32, "batch_size": 2, "format": "onnx", "device": "cpu"}
    )
    subject = running.Subject(export_model(settings.model).folder)
    monkeypatch.undo()
    memory, on_gpu = worker.call(f"{running.__name__}:peak_memory", subject)
    assert 2e7 < memory < 2.5e8  # torch alone takes more
    assert on_gpu is None


def test_a_worker_can_limit_its_threads_before_numpy_is_imported(folder):
    program = (
        "import pickle, sys, torchcrate.builder.worker; pickle.load(sys.stdin.buffer);"
        "print({'numpy', 'torch'} & set(sys.modules))"
    )
    subject = running.Subject(folder, eager=from_keywords({"model": TINY}).model)
    done = subprocess.run([sys.executable, "-c", program], input=pickle.dumps(subject), capture_output=True)
    assert done.stdout == b"set()\n", done.stderr


def test_bench_measures_a_running_server(folder):
    command = [*TORCHCRATE, "serve", folder.path, "--port=0"]
    env = {**os.environ, "TORCHCRATE_TOKEN": "abc"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=env
    ) as server:
        try:
            url = server.stdout.readline().strip()
            found = torchcrate_json("bench", "--url", url, "--duration=0.2", "--clients=2", env=env)
        finally:
            server.terminate()
    assert found["answered"] >= 2
    assert not found["failures"]
    assert found["latency_ms"]["p50"] <= found["latency_ms"]["p99"]
