"""The CPU time that a picture costs the model's process, which is the one that cannot be multiplied."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import psutil

from torchcrate.builder.measure.timing import in_turn
from torchcrate.serving import cpus
from torchcrate.serving.folder import ModelFolder

from .contestants import OURS, Setup
from .results import Results
from .server import settle, started
from .workloads import Question

CPU_TIME = "Model process, CPU ms per picture"
BATCH_MEAN = "Model process, pictures per batch"
MEASURES = (CPU_TIME, BATCH_MEAN)
BATCH = 32
_CLIENTS = 3 * BATCH
_BUSY_SECONDS, _FREE_SECONDS = 0.5, 0.02


def measure(model: ModelFolder, question: Question, repeats: int, seconds: float, results: Results) -> None:
    """The model gets one thread, since further ones would only spin."""
    workers = max(2, cpus.available())
    with ExitStack() as stack:
        alone, fronted = servers = [
            stack.enter_context(started(OURS, Setup(batch=BATCH, workers=count, one_thread=True), model))
            for count in (1, workers)
        ]
        settle(servers, question)
        cases = [
            ("1 worker", alone, False),
            (f"{workers} workers", fronted, False),
            (f"{workers} workers, busy model", fronted, True),
        ]
        for repeat in range(repeats):
            for name, server, busy in in_turn(cases, repeat):
                process = server.program.family()[0]
                with server.awake():
                    server.load(question, _CLIENTS, 0)
                    batches, spent = server.batches(), _cpu_seconds(process)
                    with _mostly_stopped(process) if busy else nullcontext():
                        pictures = server.load(question, _CLIENTS, seconds).answered
                    results.add(CPU_TIME, name, (_cpu_seconds(process) - spent) * 1e3 / pictures)
                    results.add(BATCH_MEAN, name, pictures / (server.batches() - batches))


def _cpu_seconds(process: psutil.Process) -> float:
    """Of all its threads, and without its children."""
    return float(sum(process.cpu_times()[:2]))


@contextmanager
def _mostly_stopped(process: psutil.Process) -> Iterator[None]:
    """Batches fill only while the model is busy, as it is on a saturated GPU. A free one never is."""
    done = threading.Event()

    def interrupt() -> None:
        while not done.wait(_FREE_SECONDS):
            process.suspend()
            done.wait(_BUSY_SECONDS)
            process.resume()

    (thread := threading.Thread(target=interrupt, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
