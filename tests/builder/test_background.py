"""Work that runs beside the export must not outlast its failure."""

import threading
from functools import partial

import psutil
import pytest

from torchcrate.builder import parallel, process
from torchcrate.builder.errors import StepError


def test_a_failure_ends_the_programs_of_nested_jobs(tmp_path):
    started = tmp_path / "pid"
    command = ["sh", "-c", 'echo $$ > "$1.new"; mv "$1.new" "$1"; exec sleep 600', "sh", started]
    job = partial(parallel.in_parallel, [partial(process.run, command, problem="Cannot sleep")])
    with pytest.raises(StepError, match="the export"), parallel.in_background(job):
        while not started.exists():
            threading.Event().wait(0.01)
        raise StepError("It is the export that failed.")
    assert not psutil.pid_exists(int(started.read_text()))


def test_success_waits_for_the_job(tmp_path):
    command = ["sh", "-c", 'sleep 0.5; touch "$1"', "sh", tmp_path / "done"]
    with parallel.in_background(partial(process.run, command, problem="Cannot touch")):
        pass
    assert (tmp_path / "done").exists()
