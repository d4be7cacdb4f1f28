"""Hosts that differ from this one: SELinux, a containerd of the system's, another build of torch."""

import json
from pathlib import Path
from types import SimpleNamespace

import docker
import pytest

from torchcrate.builder.cli import doctor
from torchcrate.builder.image import build, local_server, smoke
from torchcrate.builder.image.engine import containers
from torchcrate.builder.image.engine.docker_api import Engine
from torchcrate.builder.image.lockfile import Lock
from torchcrate.builder.image.wheels import cuda
from torchcrate.builder.settings.image import ImageSettings
from torchcrate.serving.folder import ModelFolder

FOLDER = ModelFolder.open(Path(__file__).parent.parent / "fixtures" / "format-1")


def engine_with(**info):
    """An engine that is never reached, and that has described itself so."""
    engine = Engine(docker.DockerClient("unix:///nonexistent/engine.sock", version="1.44"))
    engine.info = info
    return engine


class Created(Exception):
    pass


@pytest.mark.parametrize("command", ["smoke", "run"])
@pytest.mark.parametrize(("selinux", "device"), [(True, "gpu"), (True, "cpu"), (False, "gpu")])
def test_selinux_labels_are_lifted_only_for_a_gpu(monkeypatch, command, selinux, device):
    # As Podman's compat/info.go lists them.
    engine = engine_with(SecurityOptions=["name=seccomp,profile=default", *["name=selinux"] * selinux])
    gpus = [docker.types.DeviceRequest(driver="cdi", device_ids=["nvidia.com/gpu=all"])]

    def create(config, *_):
        raise Created(config["HostConfig"]["SecurityOpt"])

    monkeypatch.setattr(engine, "gpu_requests", lambda: gpus)
    monkeypatch.setattr(engine.client.api, "create_container_from_config", create)
    monkeypatch.setattr(local_server, "connect", lambda: engine)
    folder = SimpleNamespace(info=SimpleNamespace(device=device))
    image = SimpleNamespace(id="image", export=SimpleNamespace(folder=folder))
    with pytest.raises(Created) as created:
        if command == "smoke":
            smoke.smoke_test(engine, "image", device)
        else:
            local_server.server_of(image, ("127.0.0.1", 0), {}, False).__enter__()
    lifted = ["label=disable"] if selinux and device == "gpu" else []
    assert created.value.args[0] == ["no-new-privileges", *lifted]
    assert containers.LOCKED_DOWN["security_opt"] == ["no-new-privileges"]


@pytest.mark.parametrize(
    ("store", "socket", "holder"),
    [
        ("driver-type", "/run/containerd/containerd.sock", "containerd"),
        ("driver-type", "/var/run/docker/containerd/containerd.sock", "docker"),
        ("Backing Filesystem", "/run/containerd/containerd.sock", "docker"),
    ],
)
def test_the_disk_that_holds_the_images_is_checked(tmp_path, monkeypatch, store, socket, holder):
    (tmp_path / holder).mkdir()
    read_text = Path.read_text
    config = f"version = 3\nroot = '{tmp_path}/containerd'\n"
    monkeypatch.setattr(
        Path,
        "read_text",
        lambda path, **how: config if str(path) == "/etc/containerd/config.toml" else read_text(path, **how),
    )
    engine = engine_with(
        DockerRootDir=f"{tmp_path}/docker", DriverStatus=[[store, "x"]], Containerd={"Address": socket}
    )
    assert engine.data_folder == tmp_path / holder
    # With the cache on another disk, doctor names both.
    monkeypatch.setenv("TORCHCRATE_CACHE", "/dev/torchcrate")
    assert f"free at {tmp_path / holder};" in list(doctor._disks(engine))[1].detail


@pytest.mark.parametrize(
    ("pinned", "wanted", "expected"),
    [
        ([""], None, "13.0"),
        ([" cu126"], None, "12.6"),
        (["", " cu126"], None, "13.0"),
        (["", " cu126"], "12.6", "12.6"),
        ([], None, "12.6"),
    ],
)
def test_a_lock_file_outranks_the_installed_torch(tmp_path, monkeypatch, pinned, wanted, expected):
    monkeypatch.setattr(cuda.metadata, "version", lambda _: "2.14.1+cu126")
    packages = " ".join(build.needs_of(FOLDER, ImageSettings(), "3.12").packages)
    # 0.1.0 wrote no variant for such a host.
    runtimes = {f"linux/amd64 python3.12{variant}: {packages}": [] for variant in pinned}
    (file := tmp_path / "torchcrate.lock").write_text(json.dumps({"format_version": 1, "runtimes": runtimes}))
    lock = Lock.read(file)
    settings = build.under_lock(FOLDER, ImageSettings(cuda=wanted), lock)
    assert cuda.torch_build("gpu", settings.cuda, settings.platform).cuda == expected
    assert (str(build.needs_of(FOLDER, settings, "3.12")) in lock.runtimes) == bool(pinned)
