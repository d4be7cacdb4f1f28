"""Short-lived containers that never outlive the run that made them for long."""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docker.errors import APIError, DockerException
from docker.models.containers import Container
from docker.types import LogConfig
from requests import RequestException

from torchcrate.builder import parallel, progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.image.engine.docker_api import Engine, asking

_OWNER_LABEL = "dev.torchcrate.owner"
_LIMIT_SECONDS = 1800
# As strict as the pod that `deploy` makes.
LOCKED_DOWN: dict[str, Any] = {
    "read_only": True,
    "tmpfs": {"/tmp": "mode=1777"},
    "cap_drop": ["ALL"],
    "security_opt": ["no-new-privileges"],
}


class StartError(StepError):
    """The container never ran."""


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def output_tail(self) -> str:
        return "\n".join((self.stderr.strip() or self.stdout.strip()).splitlines()[-12:])


def _machine() -> str:
    """Names the space in which process IDs mean something: CI jobs often share one engine."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{namespace.stat().st_ino if namespace.exists() else 0}"


def _is_abandoned(owner: str) -> bool:
    machine, _, pid = owner.rpartition(" ")
    if machine != _machine() or not pid.isdigit():
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def abandoned(engine: Engine) -> list[str]:
    """The containers of runs on this machine that were killed."""
    with asking("list its containers"):
        found = engine.client.api.containers(all=True, filters={"label": _OWNER_LABEL})
    return [container["Id"] for container in found if _is_abandoned(container["Labels"][_OWNER_LABEL])]


def remove_abandoned(engine: Engine) -> None:
    for container in abandoned(engine):
        progress.note("Removing container %s, which a killed run left.", container[:12])
        remove(engine, container)


def remove(engine: Engine, container: str) -> None:
    # Another run may be removing it, or the engine may be gone; the next run tries again.
    with suppress(DockerException, RequestException):
        engine.client.api.remove_container(container, force=True, v=True)


@contextmanager
def created(engine: Engine, image: str, **options: Any) -> Iterator[Container]:
    """A container that is removed afterwards."""
    # Some engines keep no readable log by default, and the log is the result.
    log = LogConfig(type="json-file", config={"max-size": "50m"})
    if options.get("device_requests") and engine.has_selinux:
        # SELinux's policy for containers denies them the GPU's device files.
        options["security_opt"] = [*options.get("security_opt", []), "label=disable"]
    labels = {_OWNER_LABEL: f"{_machine()} {os.getpid()}"}
    with asking("create a container"):
        container = engine.client.containers.create(
            image, platform=engine.target, labels=labels, log_config=log, **options
        )
    try:
        yield container
    finally:
        remove(engine, str(container.id))


def offline(command: Sequence[str]) -> dict[str, Any]:
    """The options that run `command` without a network."""
    return {"entrypoint": list(command), "network_mode": "none"}


def start(container: Container) -> None:
    with asking("start a container"):
        try:
            container.start()
        except APIError as error:
            raise StartError(f"The container did not start: {error.explanation}") from error


def finish(container: Container) -> Outcome:
    start(container)
    with asking("run a container"):
        status = _wait(container)
        stdout, stderr = container.logs(stderr=False), container.logs(stdout=False)
    return Outcome(status, stdout.decode(errors="replace"), stderr.decode(errors="replace"))


def _wait(container: Container) -> int:
    """Poll, since a blocked request could not be cancelled from another thread."""
    deadline = time.monotonic() + _LIMIT_SECONDS
    while time.monotonic() < deadline:
        parallel.stop_if_cancelled()
        container.reload()
        if container.status in ("exited", "dead", "stopped"):
            return int(container.attrs["State"]["ExitCode"])
        time.sleep(0.1)
    raise StepError(f"The container was still running after {_LIMIT_SECONDS // 60} minutes, and was stopped.")


def run(engine: Engine, image: str, command: Sequence[str], **options: Any) -> Outcome:
    with created(engine, image, **offline(command), **options) as container:
        return finish(container)
