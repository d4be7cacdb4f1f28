"""What decides the figures of `make benchmark`, and what it promises to clean up."""

import json
import sys
from argparse import Namespace

import psutil
import pytest

from scripts.benchmark import gpu
from scripts.benchmark.processes import Program
from scripts.benchmark.results import Ratio, Results
from scripts.benchmark.workloads import Question
from torchcrate.builder.errors import StepError


@pytest.fixture
def results(tmp_path):
    made = Results(tmp_path / "part.json", {})
    for who, values in {"ours": [30, 12, 10], "steady": [8, 8, 8], "lucky": [1, 2, 99]}.items():
        for value in values:
            made.add("rate", who, value)
    return made


def test_results_are_on_disk_as_they_come(results):
    assert json.loads(results.path.read_text())["samples"]["rate"]["ours"] == [30, 12, 10]


def test_a_ratio_is_of_medians_against_the_best_peer(results):
    row = Ratio("", ("rate", "ours"), results.best("rate", ["lucky", "steady"])).row(results)
    assert row[1:] == ["ours 12.0 (10.0 to 30.0) / steady 8.00", "1.50×"]
    assert Ratio("", ("rate", "ours"), results.best("rate", ["absent"])).row(results)[1] == "not measured"


def test_an_answer_must_have_the_right_classes_and_scores():
    question = Question(b"", [0.5, 0.2, 0.15, 0.1, 0.04, 0.01])

    def is_right(indices, scores):
        given = [{"index": index, "score": score} for index, score in zip(indices, scores, strict=True)]
        return question.is_right(json.dumps({"predictions": given}).encode())

    assert is_right(range(5), [0.505, 0.2, 0.15, 0.1, 0.04])
    assert not is_right(range(5), [0.52, 0.2, 0.15, 0.1, 0.04])
    assert not is_right([1, 0, 2, 3, 4], [0.5, 0.2, 0.15, 0.1, 0.04])
    assert not is_right(range(1, 6), question.scores[1:])
    assert not is_right([], [])
    assert not question.is_right(b"<html>")


def test_ctrl_c_ends_a_paused_program_and_its_detached_child(tmp_path):
    code = "import subprocess; subprocess.run(['sleep', '600'], start_new_session=True)"
    with pytest.raises(KeyboardInterrupt), Program([sys.executable, "-c", code], tmp_path) as program:
        program.wait_until(lambda: len(program.family()) == 2)
        family = program.family()
        program.pause()
        raise KeyboardInterrupt
    _, left = psutil.wait_procs(family, timeout=0.5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_no_figure_is_named_after_cuda_graphs_that_were_dropped():
    on_gpu = Namespace(on_cpu=False)
    gpu._require_graphs(gpu.GRAPHED, ["freeze", "cuda-graphs"], on_gpu)
    gpu._require_graphs(gpu.OURS, ["freeze"], on_gpu)
    with pytest.raises(StepError, match="dropped cuda-graphs"):
        gpu._require_graphs(gpu.GRAPHED, ["freeze"], on_gpu)
