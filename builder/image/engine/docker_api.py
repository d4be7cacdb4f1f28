"""Docker or Podman, through the Docker SDK, with failures that name their cause."""

import copy
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self, cast

import docker
import requests
import urllib3
from docker.errors import APIError, DockerException, NotFound, StreamParseError
from docker.types import DeviceRequest
from docker.utils import version_gte

from torchcrate.builder import cache, progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.image.engine import containerd_store
from torchcrate.builder.reference import Reference

# A load answers only after the engine has unpacked gigabytes.
_TIMEOUT_SECONDS = 3600
_CONNECT_SECONDS = 20
_CDI_GPU = "nvidia.com/gpu"
_START = "Start Docker or Podman (`torchcrate doctor` checks it), then run the command again."


class EngineUnreachable(StepError):
    pass


def _podman_sockets() -> list[str]:
    if os.environ.get("DOCKER_HOST") or os.environ.get("DOCKER_CONTEXT"):
        return []
    folders = filter(None, [os.environ.get("XDG_RUNTIME_DIR"), "/run"])
    return [
        f"unix://{path}" for folder in folders if os.access(path := f"{folder}/podman/podman.sock", os.W_OK)
    ]


def connect() -> "Engine":
    """The engine that `docker` would use, or else a Podman socket."""
    failures = []
    for address in [None, *_podman_sockets()]:
        try:
            if address:
                client = docker.DockerClient(address, timeout=_CONNECT_SECONDS)
            else:
                client = docker.from_env(timeout=_CONNECT_SECONDS)
        except DockerException as error:
            failures.append(str(error))
        else:
            client.api.timeout = _TIMEOUT_SECONDS
            return Engine(client)
    if "Permission denied" in failures[0]:
        raise EngineUnreachable(
            "This user may not use the Docker engine's socket.",
            'Run `sudo usermod -aG docker "$USER"` and log in again, or use rootless Podman.',
        )
    where = f" at DOCKER_HOST={host}" if (host := os.environ.get("DOCKER_HOST")) else ""
    progress.log.debug("%s", failures[0])
    raise EngineUnreachable(
        f"No container engine answers{where}.",
        "Start Docker (`sudo systemctl start docker`) or Podman (`systemctl --user start podman.socket`). "
        "In a torchcrate checkout, `make setup` installs one where it can.",
    )


def connect_if_running() -> "Engine | None":
    try:
        return connect()
    except EngineUnreachable:
        return None


@contextmanager
def asking(action: str) -> Iterator[None]:
    """Turn the SDK's and the connection's errors into a sentence."""
    try:
        yield
    except APIError as error:
        raise _refusal(action, str(error.explanation or error)) from error
    except (
        requests.RequestException,
        urllib3.exceptions.HTTPError,
        ConnectionError,
        StreamParseError,
    ) as error:
        raise EngineUnreachable(f"The engine went away when asked to {action} ({error}).", _START) from error
    except DockerException as error:
        raise _refusal(action, str(error)) from error


def _refusal(action: str, said: str) -> StepError:
    full = "no space left" in said.lower()
    remedy = "The engine's disk is full: free some of it (`torchcrate clean`, `docker system df`)."
    return StepError(f"The engine could not {action}: {said.strip()}", remedy if full else "")


def failure_in(event: dict[str, Any]) -> str:
    return str((event.get("errorDetail") or {}).get("message") or event.get("error") or "")


def follow(events: Iterable[dict[str, Any]], action: str) -> str:
    """The text of a stream. The engine reports failures inside it, under HTTP 200."""
    text = ""
    for event in events:
        if said := event.get("stream", ""):
            progress.log.debug("%s", said.rstrip())
            text += said
        failure = failure_in(event)
        if failure or "Error unpacking image" in said:
            raise _refusal(action, "\n".join([failure, *text.splitlines()[-15:]]))
    return text


class Engine:
    def __init__(self, client: docker.DockerClient) -> None:
        self.client = client
        # The platform to ask for, where one image can hold several.
        self.target: str | None = None

    def targeting(self, platform: str) -> Self:
        """This engine, made to inspect, save and run an image's part for `platform`.

        The containerd store keeps all platforms under one name and one ID, and prefers its own.
        It can be asked for another from Docker 28.1.
        """
        version = self.client.api.api_version
        if not (self.has_containerd_store and version_gte(version, containerd_store.PLATFORM_API)):
            return self
        aimed = copy.copy(self)
        aimed.target = platform
        return aimed

    @cached_property
    def info(self) -> dict[str, Any]:
        with asking("describe itself"):
            return dict(self.client.info())

    @cached_property
    def product(self) -> str:
        with asking("give its version"):
            version = self.client.version()
        podman = any("Podman" in part["Name"] for part in version.get("Components") or [])
        return f"{'Podman' if podman else 'Docker'} {version['Version']}"

    @property
    def is_podman(self) -> bool:
        return self.product.startswith("Podman")

    @property
    def has_classic_store(self) -> bool:
        """Only Docker's classic store loads an archive that leaves out the layers it already has."""
        return not self.is_podman and not self.has_containerd_store

    @property
    def has_containerd_store(self) -> bool:
        return any(key == "driver-type" for key, _ in self.info.get("DriverStatus") or [])

    @property
    def has_selinux(self) -> bool:
        return "name=selinux" in (self.info.get("SecurityOptions") or [])

    @property
    def platform(self) -> str:
        machine = self.info["Architecture"]
        return "linux/" + {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, str(machine))

    @property
    def data_folder(self) -> Path | None:
        """Where images are stored, if that is on this machine."""
        docker_root = self.info.get("DockerRootDir") or ""
        path = Path(containerd_store.folder(self.info) if self.has_containerd_store else docker_root)
        local = self.client.api.base_url == "http+docker://localhost"
        return path if local and path.is_absolute() and os.access(path, os.F_OK) else None

    def require_space(self, size: int) -> None:
        if self.data_folder:
            cache.require_space(self.data_folder, size, "the image", "or give the engine a larger disk")

    def gpu_requests(self) -> list[DeviceRequest]:
        """How to ask this engine for its GPUs; empty if it shows no sign of having any."""
        through_cdi = [DeviceRequest(driver="cdi", device_ids=[f"{_CDI_GPU}=all"])]
        if self.is_podman:
            specifications = (
                file for at in ("/etc/cdi", "/var/run/cdi") for file in Path(at).glob("nvidia*")
            )
            return through_cdi if any(specifications) else []
        if any(device["ID"].startswith(_CDI_GPU) for device in self.info.get("DiscoveredDevices") or []):
            return through_cdi
        if "nvidia" in (self.info.get("Runtimes") or {}) or shutil.which("nvidia-container-runtime-hook"):
            return [DeviceRequest(count=-1, capabilities=[["gpu"]])]
        return []

    def find(self, image: str) -> dict[str, Any] | None:
        with asking(f"inspect {image}"):
            try:
                found = dict(self.client.api.inspect_image(image))
                if not self.target:
                    return found
                part = containerd_store.get_for(self.client.api, image, "json", self.target).json()
                # The part has an ID of its own, by which the engine cannot find it again.
                return {**part, "Id": found["Id"]}
            except NotFound:
                return None

    def save(self, image: str) -> Iterator[bytes]:
        with asking(f"save {image}"):
            if self.target:
                yield from containerd_store.get_for(self.client.api, image, "get", self.target).iter_content(
                    2**21
                )
            else:
                yield from self.client.api.get_image(image)

    def in_registry(self, image: str) -> bool:
        """Whether the engine, with the user's login, finds `image` in its registry."""
        with asking(f"look up {image}"):
            try:
                self.client.api.inspect_distribution(image)
            except DockerException as error:
                progress.log.debug("%s", error)
                return False
        return True

    def get(self, image: str) -> dict[str, Any]:
        if (found := self.find(image)) is None:
            raise StepError(f"{image} vanished from the engine.", "Run the command again.")
        return found

    def tag(self, image: str, reference: Reference) -> None:
        with asking(f"tag {reference}"):
            self.client.api.tag(image, reference.name, reference.tag, force=True)

    def pull(self, reference: Reference, platform: str) -> None:
        version = reference.digest or reference.tag or "latest"
        with asking(action := f"pull {reference}"):
            events = self.client.api.pull(
                reference.name, version, stream=True, decode=True, platform=platform
            )
            follow(events, action)

    def load(self, archive: Iterator[bytes]) -> str:
        """Load an archive of one image, and give its ID."""
        with asking(action := "load the image"):
            said = follow(self.client.api.load_image(cast(bytes, archive), quiet=True), action)
        if not (loaded := re.search(r"Loaded image(?: ID|\(s\))?: (\S+)", said)):
            raise EngineUnreachable(f"The engine did not finish loading the image. {said}".strip(), _START)
        return str(self.get(loaded[1])["Id"])

    def build(
        self, context: Iterator[bytes], platform: str, target: str | None = None, fresh: bool = False
    ) -> str:
        """Build a tar context, and give the untagged image's ID."""
        with asking(action := "build the Dockerfile"):
            events = self.client.api.build(
                fileobj=cast(IO[bytes], context),
                custom_context=True,
                target=target,
                nocache=fresh,
                # Asked for its own platform, the classic builder may try to pull a local base.
                platform=None if platform == self.platform else platform,
                # An engine that was started without firewall rules has no other way out.
                network_mode="host",
                rm=True,
                forcerm=True,
                decode=True,
            )
            said = follow(events, action)
        if not (built := re.findall(r"^Successfully built ([0-9a-f]+)", said, re.MULTILINE)):
            raise EngineUnreachable("The engine did not finish building the image.", _START)
        return str(self.get(built[-1])["Id"])


def labels_of(image: dict[str, Any]) -> dict[str, str]:
    return dict(image["Config"].get("Labels") or {})


def platform_of(image: dict[str, Any]) -> str:
    return f"{image['Os']}/{image['Architecture']}"
