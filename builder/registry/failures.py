"""What a registry's refusal means, and which failures are worth another try."""

import math
import random
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Event
from typing import TypeVar

import httpx
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

from torchcrate.builder import progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.registry.oci import MALFORMED

T = TypeVar("T")

FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30
_LONGEST_RETRY_AFTER_SECONDS = 300


class RegistryError(StepError):
    """`status` is the HTTP status, where there was an answer."""

    def __init__(self, problem: str, remedy: str = "", status: int | None = None) -> None:
        super().__init__(problem, remedy)
        self.status = status


class TransientError(RegistryError):
    retry_after = 0.0
    most_retries = math.inf


def retrying(action: Callable[[], T], retries: int, cancelled: Event) -> T:
    for attempt in range(retries):
        try:
            return action()
        except TransientError as error:
            hopeless = attempt >= error.most_retries or error.retry_after > _LONGEST_RETRY_AFTER_SECONDS
            if hopeless or cancelled.is_set():
                raise
            # The jitter keeps parallel uploads from coming back in step.
            pause = min(FIRST_PAUSE_SECONDS * 2**attempt, _LONGEST_PAUSE_SECONDS) * random.uniform(1, 1.25)
            pause = max(pause, error.retry_after)
            progress.note("%s Trying again in %.1f s.", error.problem, pause)
            if cancelled.wait(pause):
                raise
    return action()


def printable(text: str) -> str:
    """Another party's words, on one line and without terminal controls."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def without(secrets: Iterable[str], text: str) -> str:
    """A server may quote the request in its error."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def words_of(response: httpx.Response, secrets: Iterable[str]) -> str:
    try:
        errors = response.json()["errors"]
        said = "; ".join(f"{error['code']}: {error.get('message', '')}" for error in errors)
    except MALFORMED:
        said = re.sub("<[^<>]*>", " ", response.text[:20_000])
    said = without(secrets, said.strip() or response.reason_phrase)
    return printable(f"{response.status_code} {said}")[:400]


def is_transient(response: httpx.Response) -> bool:
    status = response.status_code
    return status in (408, 429) or (status >= 500 and status not in (501, 505, 507))


def transient(response: httpx.Response, problem: str) -> TransientError:
    limited = response.status_code == 429
    error = TransientError(
        problem,
        ("Wait until the rate limit ends" if limited else "Check the registry's health")
        + ", then run the command again: finished layers are not sent twice.",
        response.status_code,
    )
    with suppress(InvalidHeader):
        error.retry_after = Retry().parse_retry_after(response.headers.get("Retry-After", ""))
    return error


def explain(
    status: int | None, said: str, name: str, user: str | None, *, manifest: bool = False
) -> tuple[str, str]:
    """The cause and the remedy of a refusal for the repository `name`.

    An engine's has no `status`. `manifest` says that the request wrote one.
    """
    host = name.partition("/")[0]
    login = f"`docker login {host}` (or `podman login {host}`)"

    def says(pattern: str) -> bool:
        return re.search(pattern, said, re.IGNORECASE) is not None

    if says("immutab|cannot be overwritten|tag.*already exists"):
        return (
            f"the tag names another image in {name}, and tags there are immutable",
            "Give a TAG that is not in use.",
        )
    if status == 413 or says("too large|exceeds.*(size|limit)|size.*exceed"):
        return (
            f"the layer is too large for {host}, or for a proxy before it",
            "Raise the limit (in nginx, client_max_body_size), or send smaller requests: UPLOAD_CHUNK_MB=50.",
        )
    if status == 411:
        return (
            f"{host}, or a proxy before it, takes no request of unknown length",
            "Set UPLOAD_CHUNK_MB=50, or 10000 where the registry takes no chunks.",
        )
    if status == 507 or says("quota|no space left"):
        return f"{host} has no room for it", "Free some storage in the registry, or raise the quota."
    if says("name.unknown|(repository|project|namespace).*(does not exist|not found|not known)"):
        return (
            f"the repository {name} does not exist",
            "Check REGISTRY, or create the repository first: some registries, such as ECR, Artifact "
            "Registry and Harbor, do not create one on a push.",
        )
    if status in (401, 403) or says("unauthorized|denied|no basic auth|authentication required"):
        if user is None:
            return f"you are not logged in to {host}", f"Run {login}."
        return (
            f"{host} refused the login of {printable(user)}, or gives it no such access to {name}",
            f"Run {login} again, with an account that has access; check that the repository exists.",
        )
    # ECR answers 405 for a manifest whose content it rejects.
    if manifest and status in (400, 405, 415):
        return (
            f"{host} rejects this manifest",
            "Check which kinds of manifest the registry takes, and that it is not a mirror or a cache.",
        )
    if status == 405:
        return f"{host} is read-only", "Push to a registry that takes uploads, not to a mirror or a cache."
    if status == 404:
        return f"{host} does not know {name}", "Check REGISTRY, and create the repository if it must exist."
    if says("x509|certificate|HTTP response to HTTPS"):
        return (
            f"the engine does not trust {host}",
            f"Put its authority in /etc/docker/certs.d/{host}/ca.crt, or list it under insecure-registries.",
        )
    return f"{host} did not accept it", "Check the registry's log, then run the command again."
