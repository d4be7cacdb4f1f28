"""Runs a function in a process of its own, so that the caller needs no torch and survives a model's crash."""

import contextlib
import faulthandler
import fcntl
import gc
import inspect
import logging
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any

from torchcrate.builder import progress
from torchcrate.builder.errors import StepError, TorchcrateError
from torchcrate.builder.source_lines import crash_report
from torchcrate.serving import watchdog
from torchcrate.serving.errors import ServingError
from torchcrate.serving.server.config import Config

_LINES_KEPT = 15
_TICK_SECONDS = 0.2
_HOOK_TIMEOUT = "TORCHCRATE_INFERENCE_TIMEOUT"
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # TorchScript orders some of what it saves by Python's string hashes
    "PYTHONIOENCODING": "utf-8:backslashreplace",
    "YOLO_OFFLINE": "true",  # a factory or a hook may import Ultralytics, which would report its use
}


def call(target: str, *arguments: object, **environment: str) -> Any:
    """Call `package.module:function` in a worker, with arguments and a result that pickle.

    Its progress and expected failures arrive as if it ran here. What it prints becomes progress.
    """
    [result] = stream(target, *arguments, **environment)
    return result


def stream(target: str, *arguments: object, **environment: str) -> Generator[Any, None, None]:
    """Like `call`, for a generator. The worker waits for its items to be taken, and `close` ends it."""
    ours, theirs = Pipe()
    lifeline, held = os.pipe()
    descriptors = (theirs.fileno(), lifeline)
    with ours, os.fdopen(held, "wb"):
        with theirs, os.fdopen(lifeline, "rb"):
            process = subprocess.Popen(
                # -P: a file in the current folder must not stand in for a library.
                [sys.executable, "-P", "-u", "-m", __name__, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=descriptors,
                start_new_session=True,
                env={**os.environ, **_ENVIRONMENT, **environment},
            )
        stderr_tail: deque[str] = deque(maxlen=_LINES_KEPT)

        def on_stderr(line: str) -> None:
            stderr_tail.append(line)
            progress.log.debug("worker: %s", line)

        readers = [
            _read_lines(process.stdout, lambda line: progress.note("The model's code printed: %s", line)),
            _read_lines(process.stderr, on_stderr),
        ]
        try:
            outcome = yield from _relay(ours, process, (target, pickle.dumps(arguments)))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=5)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever the model's code started
            process.wait()
            for reader in readers:
                reader.join(timeout=1)
    if outcome is None:
        raise _death(process.returncode, "\n".join(stderr_tail))
    kind, value = outcome
    if kind == "raise":
        raise value


def _read_lines(stream: IO[bytes] | None, take: Callable[[str], None]) -> threading.Thread:
    def read() -> None:
        assert stream
        with stream:
            for line in stream:
                # Of a progress bar, only its last state.
                if text := line.decode(errors="replace").rstrip().rpartition("\r")[2]:
                    take(text)

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    return thread


def _relay(
    connection: Connection, process: subprocess.Popen[bytes], request: object
) -> Generator[Any, None, Any]:
    """Mirror the worker's steps and log, and yield its items. Returns its last message, None if it died."""
    mirrored: list[progress.Step] = []

    def mirror(steps: list[progress.Step]) -> None:
        while mirrored:
            progress.running.remove(mirrored.pop())
        mirrored.extend(steps)
        progress.running.extend(steps)

    try:
        connection.send(request)
        while True:
            if not connection.poll(1):
                if process.poll() is not None:  # a child of the worker may hold the connection open
                    return None
                continue
            kind, value, steps = connection.recv()
            mirror(steps)
            if kind == "log":
                level, text, extra = value
                progress.log.log(level, "%s", text, extra=extra)
            elif kind == "item":
                yield value
            elif kind != "tick":
                return kind, value
    except (EOFError, ConnectionError):
        return None
    finally:
        mirror([])


def _death(status: int, stderr_tail: str) -> StepError:
    if status == -signal.SIGKILL:
        return StepError(
            "The process that ran the model was killed, most likely for want of memory.",
            "Lower BATCH_SIZE or IMAGE_SIZE, or give the machine more memory.",
        )
    how = f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"
    return StepError(
        f"The model's code crashed its process ({how}).\n{stderr_tail}".strip(),
        "Check that the model loads and runs in plain Python.",
    )


class _Reporter(logging.Handler):
    """The worker's end of the connection."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, kind: str, value: object = None) -> None:
        with self._sending:
            self._connection.send((kind, value, progress.running[:]))

    def emit(self, record: logging.LogRecord) -> None:
        extra = {key: value for key, value in vars(record).items() if key in ("step", "finished")}
        self.send("log", (record.levelno, record.getMessage(), extra))


def _die_with_parent(lifeline: int, reporter: _Reporter) -> None:
    """The lifeline closes when the parent ends, however it ends. A hook that hangs ends the worker too."""
    # On Linux the kernel then ends this process group with SIGIO, even in code that holds Python's lock.
    with contextlib.suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        with contextlib.suppress(OSError):
            while not wait([lifeline], timeout=_TICK_SECONDS):
                if error := _hung_hook():
                    reporter.send("raise", error)
                    break
                reporter.send("tick")
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _hung_hook() -> ServingError | None:
    try:
        if watchdog.is_busy():
            watchdog.check(Config.read({_HOOK_TIMEOUT: os.environ.get(_HOOK_TIMEOUT, "")}).inference_timeout)
    except ServingError as error:
        return error
    return None


def _portable(error: BaseException) -> BaseException:
    if isinstance(error, TorchcrateError | ServingError):
        return error
    if report := crash_report(error):
        return report
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, error.filename)
    return RuntimeError(f"The worker failed:\n{''.join(traceback.format_exception(error))}")


def _main() -> None:
    connection, lifeline = Connection(int(sys.argv[1])), int(sys.argv[2])
    del sys.argv[1:]  # for model code that parses arguments as it is imported
    reporter = _Reporter(connection)
    _die_with_parent(lifeline, reporter)
    faulthandler.enable(all_threads=False)
    gc.set_threshold(200_000)  # importing torch makes a million objects that all stay
    warnings.simplefilter("ignore", FutureWarning)
    progress.log.addHandler(reporter)
    progress.log.setLevel(logging.DEBUG)
    progress.log.propagate = False
    target, arguments = connection.recv()
    try:
        result = pkgutil.resolve_name(target)(*pickle.loads(arguments))
        for item in result if inspect.isgenerator(result) else [result]:
            reporter.send("item", item)
        reporter.send("end")
    except BaseException as error:
        progress.log.debug("%s", traceback.format_exc())
        reporter.send("raise", _portable(error))
    gc.freeze()  # or the exit would spend a second collecting torch's objects


if __name__ == "__main__":
    _main()
