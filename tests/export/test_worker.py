"""The worker process. These functions import no torch, so each call is quick."""

import logging
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from torchcrate.builder import progress, worker
from torchcrate.builder.errors import InputError, StepError

CODE = """
import ctypes, os, re, signal, subprocess, sys
from torchcrate.builder import progress
from torchcrate.builder.errors import InputError

def chatty(word):
    with progress.step("Working"):
        print("from Python")
        os.write(1, b"from C \\xff\\n")
        progress.warn("careful")
    return word * 2, os.environ["PYTHONHASHSEED"]

def variable(name): return os.environ.get(name)
def refuses(): raise InputError("No.", "Do this.")
def raises(): return 1 / 0
def exits(): sys.exit(0)
def vanishes(): os._exit(0)
def segfaults(): ctypes.string_at(0)
def is_killed(): os.kill(os.getpid(), signal.SIGKILL)

def hangs(fifo):
    child = subprocess.Popen(["sleep", "300"])
    with open(fifo, "w") as file:
        print(os.getpid(), child.pid, file=file)
    re.match("(a+)+$", "a" * 99 + "b")  # never lets go of the interpreter's lock
"""


@pytest.fixture(autouse=True)
def code(tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text(CODE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_results_and_progress_come_back_and_prints_stay_off_stdout(capfd, caplog):
    with caplog.at_level(logging.INFO, "torchcrate"):
        assert worker.call("theirs:chatty", "é") == ("éé", "0")
    assert capfd.readouterr().out == ""
    assert {"Working...", "careful", "The model's code printed: from Python"} <= set(caplog.messages)
    assert any("from C" in message for message in caplog.messages)
    assert progress.running == []


@pytest.mark.parametrize("name", ["HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY"])
def test_libraries_are_told_not_to_call_home(monkeypatch, name):
    monkeypatch.delenv(name, raising=False)
    assert worker.call("theirs:variable", name) == "1"


def test_the_users_code_finds_ultralytics_offline(monkeypatch):
    monkeypatch.delenv("YOLO_OFFLINE", raising=False)
    assert worker.call("theirs:variable", "YOLO_OFFLINE") == "true"


def test_an_expected_failure_arrives_as_itself():
    with pytest.raises(InputError) as failure:
        worker.call("theirs:refuses")
    assert (failure.value.problem, failure.value.remedy) == ("No.", "Do this.")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("raises", r"(?s)model's code raised ZeroDivisionError.*theirs.py:\d+"),
        ("exits", "model's code raised SystemExit"),
        ("vanishes", r"model's code crashed its process \(exit status 0\)"),
        ("segfaults", r"(?s)model's code crashed.*Segmentation fault.*theirs.py"),
        ("is_killed", "want of memory"),
    ],
)
def test_a_crash_in_the_models_code_is_reported_as_that(function, message):
    with pytest.raises(StepError, match=message):
        worker.call(f"theirs:{function}")


def test_a_bug_of_ours_keeps_its_traceback():
    with pytest.raises(RuntimeError, match=r"(?s)Traceback.*TypeError"):
        worker.call("torchcrate.builder.progress:human_size", None)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_the_worker_and_its_children_end_with_the_parent(tmp_path, ending):
    os.mkfifo(fifo := tmp_path / "pids")
    program = f"""
        import signal
        from torchcrate.builder import worker
        signal.signal(signal.SIGINT, signal.default_int_handler)
        worker.call("theirs:hangs", {str(fifo)!r})
    """
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(program)], stderr=subprocess.DEVNULL
    ) as parent:
        started = [psutil.Process(int(pid)) for pid in fifo.read_text().split()]
        parent.send_signal(ending)
    survivors = started
    for _ in range(200):
        if not (survivors := [p for p in psutil.wait_procs(survivors, timeout=0.05)[1] if not is_dead(p)]):
            break
    for process in survivors:
        process.kill()
    assert (len(started), survivors) == (2, [])


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
