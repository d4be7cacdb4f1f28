"""Programs that run side by side, each with a time limit. None can stop another."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

# After Ctrl-C's signal, for pytest to explain its failures and for the benchmark to print its figures.
GRACE_SECONDS = 5


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    seconds: float


@dataclass(frozen=True)
class Outcome:
    step: Step
    status: int | None  # None: it was stopped at its limit
    seconds: float
    stdout: str
    stderr: str


class _Running:
    def __init__(self, step: Step, folder: Path, env: Mapping[str, str], cleanup: ExitStack) -> None:
        self._step, self._started, self._late = step, time.monotonic(), False
        self._files = [cleanup.enter_context(tempfile.TemporaryFile()) for _ in range(2)]  # noqa: SIM115
        self._process = subprocess.Popen(
            step.command,
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self._files[0],
            stderr=self._files[1],
            start_new_session=True,
        )
        cleanup.callback(self._end)

    def poll(self) -> Outcome | None:
        seconds = time.monotonic() - self._started
        if self._process.poll() is None:
            if seconds > self._step.seconds and not self._late:
                self._late = True
                self._signal(signal.SIGINT)
            if seconds < self._step.seconds + GRACE_SECONDS:
                return None
        self._signal(signal.SIGKILL)  # and what it left behind, which may hold the GPU
        stdout, stderr = (
            os.pread(file.fileno(), 1 << 24, 0).decode(errors="replace") for file in self._files
        )
        return Outcome(self._step, None if self._late else self._process.returncode, seconds, stdout, stderr)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _end(self) -> None:
        if self._process.poll() is None:
            self._signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)
            self._signal(signal.SIGKILL)


def together(steps: Sequence[Step], folder: Path, env: Mapping[str, str]) -> Iterator[Outcome]:
    """In the order that they end."""
    with ExitStack() as cleanup:
        running = [_Running(step, folder, env, cleanup) for step in steps]
        while running:
            time.sleep(0.05)
            for one in running[:]:
                if outcome := one.poll():
                    running.remove(one)
                    yield outcome
