"""The login that `docker login` or `podman login` stored, in a file or with a credential helper."""

import base64
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchcrate.builder import process
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.reference import DOCKER_HUB
from torchcrate.builder.registry.oci import MALFORMED
from torchcrate.builder.text import read_text

_HUB_KEY = "https://index.docker.io/v1/"
_IDENTITY_USER = "<token>"


@dataclass(frozen=True)
class Login:
    file: Path  # that holds it, or that names its helper
    user: str
    secret: str = field(repr=False)

    @property
    def is_identity_token(self) -> bool:
        return self.user == _IDENTITY_USER

    @property
    def basic(self) -> str:
        return base64.b64encode(f"{self.user}:{self.secret}".encode()).decode()


def canonical_host(host: str | None) -> str:
    host = (host or DOCKER_HUB).lower()
    return DOCKER_HUB if host in ("index.docker.io", "registry-1.docker.io") else host


def find(host: str, repository: str) -> Login | None:
    for file in _files():
        if not os.access(file, os.R_OK) or not (text := read_text(file).strip()):
            continue
        try:
            if login := _from_file(file, json.loads(text), host, repository):
                return login
        except MALFORMED:
            # The exception could quote the secret.
            raise InputError(
                f"The login file {file} is damaged.", f"Repair or remove it, then run `docker login {host}`."
            ) from None
    return None


def _files() -> Iterator[Path]:
    if chosen := os.environ.get("REGISTRY_AUTH_FILE"):
        yield Path(chosen)
    yield Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    yield Path(f"{runtime}/containers" if runtime else f"/run/containers/{os.getuid()}", "auth.json")
    yield Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers/auth.json")


def _from_file(file: Path, config: dict[str, Any], host: str, repository: str) -> Login | None:
    helpers = {_scope(key): name for key, name in (config.get("credHelpers") or {}).items()}
    helper = helpers.get(host, config.get("credsStore"))
    if helper and (login := _from_helper(file, helper, host)):
        return login
    entries = {_scope(key): entry for key, entry in (config.get("auths") or {}).items()}
    # Podman also stores logins for a path in a registry; the longest wins.
    scope = f"{host}/{repository}"
    while scope and scope not in entries:
        scope = scope.rpartition("/")[0]
    entry = entries.get(scope) or {}
    if entry.get("identitytoken"):
        return Login(file, _IDENTITY_USER, str(entry["identitytoken"]))
    if entry.get("auth"):
        user, secret = base64.b64decode(entry["auth"]).decode().split(":", 1)
        return Login(file, user, secret)
    return Login(file, str(entry["username"]), str(entry["password"])) if entry.get("password") else None


def _scope(key: str) -> str:
    """Old clients wrote a URL, whose path means nothing."""
    _, is_url, rest = key.rpartition("://")
    host, slash, path = rest.rstrip("/").partition("/")
    return canonical_host(host) + ("" if is_url else slash + path)


def _from_helper(file: Path, name: str, host: str) -> Login | None:
    program = f"docker-credential-{name}"
    problem = f"The credential helper that {file} names gave no login for {host}"
    remedy = f"Install or repair {program}, or remove it from that file and run `docker login {host}`."
    server = _HUB_KEY if host == DOCKER_HUB else host
    answer = process.run([program, "get"], stdin=server, problem=problem, remedy=remedy, check=False)
    if answer.returncode != 0:
        # Helpers write their errors to stdout, where a half-written login could stand too.
        said = f"{answer.stdout.partition('{')[0]} {answer.stderr}".strip()
        if "credentials not found" in said.lower():
            return None
        raise StepError(f"{problem}: {said or f'exit status {answer.returncode}'}", remedy)
    try:
        stored = json.loads(answer.stdout)
        return Login(file, str(stored["Username"]), str(stored["Secret"])) if stored["Secret"] else None
    except MALFORMED:
        raise StepError(f"{problem}: its answer is not the expected JSON.", remedy) from None
