"""Starting Debian's docker-registry on loopback: open, or with TLS and a password or tokens."""

import base64
import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support import free_port

USER = "builder"
PASSWORD = "s3cret:with a spâce"


@dataclass(frozen=True)
class Registry:
    host: str  # 127.0.0.1:port
    storage: Path
    ca: Path | None = None


def certificate(folder, name="server"):
    """A self-signed certificate for 127.0.0.1, which is its own authority, and its key."""
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-days",
        "2",
        "-subj",
        f"/CN={name}",
    ]
    names = "subjectAltName=IP:127.0.0.1,DNS:localhost"
    subprocess.run(
        [*command, "-addext", names, "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    return cert, key


def write_login(file, key, user=USER, password=PASSWORD):
    """As `docker login` and `podman login` do."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(
        json.dumps({"auths": {key: {"auth": base64.b64encode(f"{user}:{password}".encode()).decode()}}})
    )


@contextmanager
def docker_registry(folder, *, tls=False, password=False, auth=None, client_ca=None):
    """`password` asks for USER and PASSWORD; `auth` is that section of the registry's configuration."""
    folder.mkdir(parents=True, exist_ok=True)
    port = free_port()
    registry = Registry(f"127.0.0.1:{port}", folder / "storage", folder / "server.crt" if tls else None)
    config = {
        "version": "0.1",
        "log": {"level": "error"},
        "storage": {"filesystem": {"rootdirectory": str(registry.storage)}, "delete": {"enabled": True}},
        "http": {"addr": registry.host, "secret": "tests"},
    }
    if tls:
        config["http"]["tls"] = dict(zip(("certificate", "key"), map(str, certificate(folder)), strict=True))
    if client_ca:
        config["http"]["tls"]["clientcas"] = [str(client_ca)]
    if password:
        users = folder / "htpasswd"
        subprocess.run(["htpasswd", "-Bbc", "-C4", users, USER, PASSWORD], check=True, capture_output=True)
        auth = {"htpasswd": {"realm": "tests", "path": str(users)}}
    if auth:
        config["auth"] = auth
    (folder / "config.yml").write_text(json.dumps(config))
    with (folder / "registry.log").open("wb") as log:
        # It would take REGISTRY_* variables for settings.
        program = shutil.which("docker-registry") or "docker-registry"
        server = subprocess.Popen([program, "serve", folder / "config.yml"], stdout=log, stderr=log, env={})
    try:
        _wait_for(server, port, folder / "registry.log")
        yield registry
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(registry.storage, ignore_errors=True)


def _wait_for(server, port, log):
    deadline = time.monotonic() + 60
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.02)
    raise RuntimeError(f"docker-registry did not start:\n{log.read_text()}")
