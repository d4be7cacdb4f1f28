"""Small real images, and private engines."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import docker
import pytest

from tests.support import REPOSITORY, torchcrate_json
from torchcrate.builder import cache
from torchcrate.builder.image import tar
from torchcrate.builder.image.base import selection
from torchcrate.builder.image.engine import containers
from torchcrate.builder.image.engine.docker_api import connect
from torchcrate.builder.reference import Reference
from torchcrate.builder.settings.image import ImageSettings

TINY = f"{REPOSITORY}/tests/models/tiny.py:classifier"
_ON_CPU = ("--format", "onnx", "--device", "cpu", "--image-size", "32")
# A factory is exported again by every command, which takes ten seconds. SMALL's export is cached.
SMALL_FACTORY = ("--model", TINY, *_ON_CPU)
SMALL = ("--model", "squeezenet1_1", "--weights", "none", "--name", "small", *_ON_CPU)
OTHER_WEIGHTS = ("--model-args", '{"num_classes": 10}')
# Both workers may hold the image, and the first to end must leave it to the other.
SMALL_TAG = f"test-small-{os.getpid()}"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start an engine or mount a disk")


def build_small(folder, *words, **options):
    return torchcrate_json("image", *SMALL, *words, cwd=folder, **options)


def shell(engine, image, script, **options):
    outcome = containers.run(engine, image, ["sh", "-c", script], **options)
    assert outcome.status == 0, outcome.stderr
    return outcome.stdout


def derive(engine, image, lines, files=()):
    """The ID of `image` with more Dockerfile lines, as root."""
    text = f"FROM {image}\nUSER 0\n{lines}\nUSER 10001\n"
    return engine.build(tar.stream([tar.from_bytes("Dockerfile", text.encode()), *files]), engine.platform)


def remove(engine, *images):
    for image in images:
        with suppress(docker.errors.APIError):
            engine.client.api.remove_image(image)


def cache_with(path, *kinds):
    """A new cache that starts with these parts of the usual one, as hard links where it can."""
    for kind in kinds:
        with cache.locked(kind):  # the other worker may be downloading
            try:
                shutil.copytree(cache.folder(kind), path / kind, copy_function=os.link)
            except shutil.Error:
                shutil.copytree(cache.folder(kind), path / kind, dirs_exist_ok=True)
    return path


def small_cache(path, built):
    """A new cache with only the wheels of a small image, so that it needs no download."""
    (path / "wheels").mkdir(parents=True)
    (path / "wheels" / cache.TAG).write_text(cache.TAG_TEXT)
    for wheel in built["wheels"]:
        shutil.copy(cache.folder("wheels") / wheel["file"], path / "wheels")
    return path


class PrivateEngine:
    """An empty engine of our own, which holds only the default base."""

    def __init__(self, folder, command):
        self.folder, self.command = folder, command
        self.address = f"unix://{folder}/sock"
        self.environment = {"DOCKER_HOST": self.address}

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, start_new_session=True)
        for _ in range(600):
            with suppress(docker.errors.DockerException):
                self.client = docker.DockerClient(self.address, timeout=600)
                return
            if self.process.poll() is not None:
                break
            time.sleep(0.1)
        raise AssertionError((self.folder / "log").read_text())

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.wait(60)

    def load_base(self):
        usual = connect()
        name = selection.choose(usual, ImageSettings().base).reference
        [image] = self.client.images.load(usual.client.api.get_image(usual.get(name)["Id"]))
        kept = Reference(None, selection.KEPT_REPOSITORY, f"{ImageSettings().base.python_version}-amd64")
        image.tag(kept.name, kept.tag)


@contextmanager
def _private(command_for):
    # A socket's path is limited to about 100 bytes, which pytest's folders can pass.
    folder = Path(tempfile.mkdtemp(prefix="engine-"))
    engine = PrivateEngine(folder, command_for(folder))
    engine.start()
    try:
        engine.load_base()
        yield engine
    finally:
        engine.stop()
        mounts = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
        for mount in sorted((m for m in mounts if m.startswith(f"{folder}/")), reverse=True):
            subprocess.run(["umount", "--lazy", mount], check=False)
        shutil.rmtree(folder)


def private_docker(programs=None, config=None):
    """TEST_DOCKERD names another dockerd, and TEST_DOCKERD_CONFIG its daemon.json, to try other versions.

    `programs` is a folder with a dockerd and the containerd that it starts.
    """

    def command(folder):
        (folder / "daemon.json").write_text(config or os.environ.get("TEST_DOCKERD_CONFIG", "{}"))
        dockerd = os.environ.get("TEST_DOCKERD") or shutil.which(
            "dockerd", path=f"{os.environ['PATH']}:/usr/sbin"
        )
        if programs:
            dockerd = f"{programs}/dockerd"
        return [
            *(dockerd, f"--host=unix://{folder}/sock", f"--config-file={folder}/daemon.json"),
            *(f"--data-root={folder}/data", f"--exec-root={folder}/run", f"--pidfile={folder}/pid"),
            *(
                "--bridge=none",
                "--iptables=false",
                "--ip6tables=false",
                "--ip-forward=false",
                "--ip-masq=false",
            ),
        ]

    # With no bridge of its own, dockerd deletes docker0; in a network namespace it finds none.
    start = ["unshare", "--net"]
    if programs:
        # It would keep its images in the machine's own containerd, if it saw that.
        hide = "mkdir -p /run/containerd && mount -t tmpfs none /run/containerd"
        script = f'{hide} && ip link set lo up && exec "$@"'
        path = f"PATH={programs}:{os.environ['PATH']}:/usr/sbin"
        start = ["env", path, *start, "--mount", "sh", "-c", script, "sh"]
    return _private(lambda folder: [*start, *command(folder)])


def private_podman():
    def command(folder):
        # Limits that need no CAP_SYS_RESOURCE, which sandboxes lack.
        (folder / "containers.conf").write_text(
            '[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]\n'
        )
        return [
            *("env", f"CONTAINERS_CONF={folder}/containers.conf", "podman", "--runtime=runc"),
            *(f"--root={folder}/data", f"--runroot={folder}/run", f"--tmpdir={folder}/tmp"),
            *("--cgroup-manager=cgroupfs", "--events-backend=none", "--storage-driver=overlay"),
            *("system", "service", "--time=0", f"unix://{folder}/sock"),
        ]

    return _private(command)
