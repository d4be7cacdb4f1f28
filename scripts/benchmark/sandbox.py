"""An empty engine and registry that touch nothing of this machine's own. Needs Linux and root."""

import ctypes
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torchcrate.builder.errors import InputError

from .processes import Program, free_port, run, scratch

_CLONE_NEWNET = 0x40000000
_TOOLS = ("dockerd", "docker", "docker-registry", "unshare", "ip")
# Debian's client has BuildKit built in. A newer one may come first on PATH, and needs a plugin for it.
DOCKER = "/usr/bin/docker" if Path("/usr/bin/docker").exists() else "docker"


@dataclass(frozen=True)
class Sandbox:
    folder: Path
    registry: str
    env: dict[str, str]

    def docker(self, *words: str | Path) -> str:
        return run([DOCKER, *words], self.folder, self.env).strip()

    def megabytes(self, image: str) -> float:
        return int(self.docker("image", "inspect", "--format={{.Size}}", image)) / 1e6


def require_tools() -> None:
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        raise InputError(
            f"The building benchmark needs {', '.join(missing)}.",
            "On Debian: sudo apt-get install docker.io docker-registry iproute2",
        )
    if os.geteuid() != 0:
        raise InputError("The building benchmark starts an engine of its own.", "Run it as root.")


@contextmanager
def _own_network() -> Iterator[None]:
    """Loopback alone, for all that this thread starts.

    Nothing can be downloaded then. And `dockerd --bridge=none` deletes any docker0 that it can see.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open("rb") as before:
        if libc.unshare(_CLONE_NEWNET) != 0:
            raise InputError(
                f"Cannot make a network namespace: {os.strerror(ctypes.get_errno())}.",
                "Run the building benchmark on a machine, or in a privileged container.",
            )
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            if libc.setns(before.fileno(), _CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), "Cannot leave the benchmark's network namespace")


@contextmanager
def sandbox(base_archive: Path) -> Iterator[Sandbox]:
    """The engine holds the base and nothing else."""
    # Sockets go into /tmp, because their paths must be short.
    with scratch() as folder, scratch(None) as sockets, _own_network():
        port, host = free_port(), f"unix://{sockets}/docker.sock"
        (folder / "daemon.json").write_text("{}")
        engine = [
            *("unshare", "--mount"),  # its mounts then end with it, however it ends
            *("dockerd", f"--host={host}", f"--config-file={folder}/daemon.json"),
            *(f"--data-root={folder}/engine", f"--exec-root={sockets}", f"--pidfile={sockets}/pid"),
            *(
                f"--containerd{kind}-namespace={folder.name}{kind}".replace("_", "0")
                for kind in ("", "-plugins")
            ),
            *(
                "--iptables=false",
                "--ip6tables=false",
                "--ip-forward=false",
                "--ip-masq=false",
                "--bridge=none",
            ),
        ]
        (folder / "registry.yaml").write_text(
            "version: 0.1\nlog: {level: error, accesslog: {disabled: true}}\n"
            f"storage: {{filesystem: {{rootdirectory: registry}}}}\nhttp: {{addr: '127.0.0.1:{port}'}}\n"
        )
        env = {"DOCKER_HOST": host, "DOCKER_CONFIG": str(folder / "client"), "DOCKER_BUILDKIT": "1"}
        env |= dict.fromkeys(("DOCKER_CONTEXT", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH"), "")
        with (
            Program(engine, folder, grace=30) as dockerd,
            Program(["docker-registry", "serve", "registry.yaml"], folder) as registry,
        ):
            dockerd.wait_until((sockets / "docker.sock").exists)
            registry.wait_until(lambda: _listens(port))
            made = Sandbox(folder, f"127.0.0.1:{port}", env)
            made.docker("load", "--input", base_archive)
            yield made


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
