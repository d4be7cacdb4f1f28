"""An image's server in a container on this machine, locked down as its pod would be."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from docker.errors import DockerException
from docker.models.containers import Container
from requests import RequestException

from torchcrate.builder import progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.image.engine import containers
from torchcrate.builder.image.engine.docker_api import Engine, EngineUnreachable, asking, connect
from torchcrate.builder.image.metadata import PORT
from torchcrate.builder.image.types import Image
from torchcrate.serving.server.config import Config


class RunningServer:
    def __init__(self, container: Container) -> None:
        self._container = container
        self._stopping = False

    def stop(self) -> None:
        """Let the server answer what it has accepted. A second call kills it."""
        number, self._stopping = "SIGKILL" if self._stopping else "SIGTERM", True
        self._signal(number)

    def logs(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each line, also as JSON. Raises if the container ends in failure without being told to stop."""
        reason, rest = "", b""
        with asking("follow the server's log"):
            for chunk in self._container.logs(stream=True, follow=True):
                *complete, rest = (rest + chunk).split(b"\n")
                for line in complete:
                    entry = _as_json(text := line.decode(errors="replace"))
                    reason = entry["reason"] if entry.get("event") == "failed" else reason
                    if self._stopping and entry.get("event") == "listening":
                        self._signal("SIGTERM")  # the first may have come before it had a handler
                    yield text, entry
            status = self._container.wait()["StatusCode"]
        if status and not self._stopping:
            killed = "It was killed, perhaps for lack of memory." if status == 137 else ""
            raise StepError(f"The server ended with status {status}.", reason or killed)

    def _signal(self, number: str) -> None:
        with suppress(DockerException, RequestException):  # it has ended already
            self._container.kill(number)


def remove_leftovers() -> None:
    """The container of a run that was killed still holds its port."""
    with suppress(EngineUnreachable):  # the build will say so
        containers.remove_abandoned(connect())


def _as_json(line: str) -> dict[str, Any]:
    """Empty unless the line is one of the server's JSON objects."""
    with suppress(ValueError):
        if isinstance(entry := json.loads(line), dict):
            return entry
    return {}


@contextmanager
def server_of(
    image: Image, address: tuple[str, int], environment: Mapping[str, str], require_gpu: bool
) -> Iterator[RunningServer]:
    """Publish the server at `address`, and pass on the server's own variables from `environment`."""
    engine = connect()
    variables = {name: environment[name] for name in Config.variables() if name in environment} | {
        "TORCHCRATE_HOST": "0.0.0.0",
        "TORCHCRATE_PORT": str(PORT),
        "TORCHCRATE_LOG_FORMAT": "json",
        "TORCHCRATE_DEVICE": "gpu" if require_gpu else environment.get("TORCHCRATE_DEVICE") or "auto",
    }
    ports = {f"{PORT}/tcp": address}
    if grpc_port := Config.read(variables).grpc_port:
        ports[f"{grpc_port}/tcp"] = (address[0], grpc_port)
    options = {"environment": variables, "ports": ports}
    gpus = engine.gpu_requests() if image.export.folder.info.device == "gpu" else []
    with ExitStack() as stack:
        try:
            container = stack.enter_context(_started(engine, image.id, device_requests=gpus, **options))
        except containers.StartError as error:
            if require_gpu or not gpus:
                raise
            progress.warn("%s Trying without the GPU.", error.problem)
            container = stack.enter_context(_started(engine, image.id, **options))
        yield RunningServer(container)


@contextmanager
def _started(engine: Engine, image: str, **options: Any) -> Iterator[Container]:
    with containers.created(engine, image, **containers.LOCKED_DOWN, **options) as container:
        containers.start(container)
        yield container
