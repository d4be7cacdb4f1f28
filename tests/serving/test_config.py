import os

import pytest

from tests.support import REPOSITORY
from torchcrate.serving import cpus
from torchcrate.serving.errors import ConfigError
from torchcrate.serving.server.config import Config


def test_the_images_defaults():
    config = Config.read({"TORCHCRATE_TOKEN": " ", "TORCHCRATE_PORT": "tcp://10.0.0.1:80", "PORT": "1"})
    assert (config.host, config.port, config.device, config.token) == ("0.0.0.0", 8080, None, None)


def test_ordinary_spellings():
    config = Config.read({"TORCHCRATE_DEVICE": " CPU\r", "TORCHCRATE_SPEED_UPS": "default, CUDA_graphs"})
    assert (config.device, config.speed_ups) == ("cpu", ("default", "cuda-graphs"))


def test_mistakes_are_reported_together_without_the_token():
    with pytest.raises(ConfigError) as refusal:
        Config.read({"TORCHCRATE_PORT": "70000", "TORCHCRATE_DEVICE": "tpu", "TORCHCRATE_TOKEN": "sécret"})
    port, device, token = str(refusal.value).splitlines()
    assert "0 to 65535" in port and "gpu, cpu, auto" in device and "ASCII" in token and "sécret" not in token


def test_every_variable_is_documented():
    manual = (REPOSITORY / "docs" / "serving.md").read_text()
    assert [name for name in Config.variables() if f"`{name}`" not in manual] == []


V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "99900000 100000\n"}, 64),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000\n", "pod/app/cpu.max": "max 100000\n"}, 3),
        ("3:cpu,cpuacct:/docker/1\n0::/", {"cpu/cpu.cfs_quota_us": "200000\n", **V1_PERIOD}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", **V1_PERIOD}, 64),
        ("", {}, 64),
    ],
)
def test_threads_follow_the_cpu_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    in_root = {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{name}": text for name, text in files.items()},
    }
    for name, text in in_root.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpus.available(tmp_path) == expected
