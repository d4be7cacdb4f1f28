"""Starting, watching and ending the programs that are measured."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
import psutil

from torchcrate.builder.errors import StepError
from torchcrate.builder.settings.resolve import GROUPS, fields_of

REPOSITORY = Path(__file__).resolve().parents[2]
HOME = platformdirs.user_cache_path("torchcrate-benchmark")
TORCHCRATE = (sys.executable, "-m", "torchcrate.builder.cli")

Command = Sequence[str | Path]


def forget_settings() -> None:
    """A TAG or BATCH_SIZE that the shell exports must not change what is measured."""
    settings = {"MODEL_NAME", *(key.upper() for group in GROUPS for key in fields_of(group))}
    for name in list(os.environ):
        if name in settings or (name.startswith("TORCHCRATE_") and name != "TORCHCRATE_CACHE"):
            del os.environ[name]


def compile_libraries() -> None:
    """Without bytecode, every process would spend seconds compiling torch, as no deployed one does."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    ours = (
        "builder.cli.push",
        "builder.registry.publish",
        "builder.workflows.report",
        "builder.export.convert",
        "serving.main",
    )
    modules = ", ".join(["torchvision", "safetensors.torch", *(f"torchcrate.{name}" for name in ours)])
    subprocess.run([sys.executable, "-c", f"import {modules}"], check=True)


@contextmanager
def undisturbed() -> Iterator[None]:
    """A second Ctrl-C must not cut the clean-up short."""
    before = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def scratch(parent: Path | None = HOME) -> Iterator[Path]:
    """By default on the cache's disk, since /tmp may be memory."""
    HOME.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="benchmark-", dir=parent))
    try:
        yield folder
    finally:
        with undisturbed():
            shutil.rmtree(folder, ignore_errors=True)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Program:
    """A process with all that it starts. Leaving the `with` block ends them."""

    def __init__(self, command: Command, folder: Path, env: Mapping[str, str] = {}, grace: float = 0) -> None:
        """It runs in `folder`. With `grace`, it gets that many seconds to stop by itself."""
        self._name = " ".join(map(str, command))
        self._grace = grace
        self._stdout, self._stderr = (tempfile.TemporaryFile(dir=folder) for _ in range(2))  # noqa: SIM115
        self.started = time.perf_counter()
        self._popen = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=self._stdout,
            stderr=self._stderr,
            start_new_session=True,
        )
        self._root = psutil.Process(self._popen.pid)

    def __enter__(self) -> "Program":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        with undisturbed():
            family = self.family()
            if self._grace:
                self._popen.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._popen.wait(self._grace)
            _signal([*family, *self.family()], signal.SIGKILL)
            if not self._stdout.closed:  # the first time, its group may hold orphans
                with suppress(ProcessLookupError):
                    os.killpg(self._popen.pid, signal.SIGKILL)
            self._popen.wait()
            self._stdout.close()
            self._stderr.close()

    def family(self) -> list[psutil.Process]:
        try:
            return [self._root, *self._root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def pause(self) -> None:
        _signal(self.family(), signal.SIGSTOP)

    def resume(self) -> None:
        _signal(self.family(), signal.SIGCONT)

    def output(self) -> str:
        """Wait for it to succeed."""
        if self._popen.wait() != 0:
            raise self.failure(f"ended with status {self._popen.returncode}")
        self._stdout.seek(0)
        return self._stdout.read().decode(errors="replace")

    def wait_until(self, ready: Callable[[], bool], seconds: float = 300) -> None:
        deadline = time.monotonic() + seconds
        while not ready():
            if self._popen.poll() is not None:
                raise self.failure(f"ended with status {self._popen.returncode}")
            if time.monotonic() > deadline:
                raise self.failure(f"was not ready after {seconds:g} s")
            time.sleep(0.05)

    def failure(self, what: str) -> StepError:
        files = (self._stdout.fileno(), self._stderr.fileno())
        tails = [os.pread(file, 2500, max(0, os.fstat(file).st_size - 2500)) for file in files]
        return StepError(f"`{self._name}` {what}:\n{b''.join(tails).decode(errors='replace')}")


def run(command: Command, folder: Path, env: Mapping[str, str] = {}) -> str:
    with Program(command, folder, env) as program:
        return program.output()


def _signal(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def total(processes: Sequence[psutil.Process], read: Callable[[psutil.Process], float]) -> float:
    amount = 0.0
    for process in processes:
        with suppress(psutil.Error):  # it may have ended since it was listed
            amount += read(process)
    return amount


def shared_fairly(process: psutil.Process) -> float:
    """The proportional set size, in which a library that several workers map counts once."""
    return float(process.memory_full_info().pss)


class PeakMemory:
    """Samples a program's memory while the `with` block runs."""

    def __init__(self, program: Program, read: Callable[[psutil.Process], float] = shared_fairly) -> None:
        self.megabytes = 0.0
        self._program, self._read = program, read
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while True:
            self.megabytes = max(self.megabytes, total(self._program.family(), self._read) / 1e6)
            if self._done.wait(0.1):
                return
