"""A running server, and the questions that are put to it."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from torchcrate.builder.errors import StepError
from torchcrate.builder.measure import load
from torchcrate.serving.folder import ModelFolder

from .contestants import SIMD_RESIZE, Setup, launch
from .processes import Program, free_port, scratch, total
from .workloads import Question

_BOUNDARY = "torchcrate-benchmark-boundary"


@dataclass(frozen=True)
class Server:
    who: str
    setup: Setup
    model: ModelFolder
    program: Program
    endpoint: load.Endpoint
    form_field: str | None

    def first_answer(self, question: Question) -> float:
        """Wait for it. Returns the seconds since the process was started."""
        body = self._body(question)

        def answers() -> bool:
            try:
                answer = load.require_answer(self.endpoint, body)
            except StepError:
                return False
            if not question.is_right(answer):
                raise StepError(f"{self.who} gives a wrong answer: {answer[:400]!r}")
            return True

        self.program.wait_until(answers)
        return time.perf_counter() - self.program.started

    def load(self, question: Question, clients: int, seconds: float) -> load.Load:
        """With no seconds, each client asks once. Every answer is checked."""
        found = load.run(self.endpoint, self._body(question), clients, seconds, question.is_right)
        if found.failures:
            raise self.program.failure(f"({self.who}, {self.setup}) failed requests, {found.failures}")
        return found

    def metrics(self) -> str:
        """torchcrate's."""
        with closing(self.endpoint.connect()) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()

    def batches(self) -> float:
        return sum(map(float, re.findall(r"^torchcrate_batch_size_count\S* (\S+)", self.metrics(), re.M)))

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Servers are kept paused between their turns, since some poll while they are idle."""
        self.program.resume()
        try:
            yield
        finally:
            self.program.pause()

    def _body(self, question: Question) -> bytes:
        if not self.form_field:
            return question.picture
        head = (
            f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="{self.form_field}"; filename="a.jpg"\r\n'
            "Content-Type: image/jpeg\r\n\r\n"
        )
        return head.encode() + question.picture + f"\r\n--{_BOUNDARY}--\r\n".encode()


@contextmanager
def started(who: str, setup: Setup, model: ModelFolder) -> Iterator[Server]:
    """It is not ready yet. Its folder is in /tmp, because a socket's path must be short."""
    with scratch(None) as folder:
        port = free_port()
        how = launch(who, setup, model, port, folder)
        endpoint = load.Endpoint.parse(f"http://127.0.0.1:{port}{how.route}")
        if how.form_field:
            endpoint = replace(
                endpoint, headers={"Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"}
            )
        with Program(how.command, folder, how.env) as program:
            yield Server(who, setup, model, program, endpoint, how.form_field)


def settle(servers: Sequence[Server], question: Question) -> None:
    """Wait until all their workers have started, which a first answer does not show, and pause them."""
    for server in servers:
        server.first_answer(question)
        if server.setup.simd and SIMD_RESIZE not in server.metrics():
            raise server.program.failure(f"has dropped the speed-up {SIMD_RESIZE}")
    processes = [process for server in servers for process in server.program.family()]

    def spent() -> float:
        return total(processes, lambda process: sum(process.cpu_times()[:2]))

    for _ in range(100):
        before = spent()
        time.sleep(0.3)
        if spent() - before < 0.1:
            break
    for server in servers:
        server.program.pause()
