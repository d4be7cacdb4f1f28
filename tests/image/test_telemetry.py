"""Nothing calls home or stores a device ID. Everything here runs where no packet can leave the machine.

ONNX Runtime first calls some seconds after its import. So a bare one is started last, and the others are
watched until it has been heard.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.image.support import SMALL_FACTORY, TINY, needs_root
from tests.support import CAT, TORCHCRATE
from torchcrate.builder.image.engine import containers

pytestmark = pytest.mark.slow
LISTENER = Path(__file__).with_name("listener.py")
BARE = "import onnxruntime, time; print('imported', flush=True); time.sleep(3600)"
HOME_CALL = "asked mobile.events.data.microsoft.com"


def wait_for(text, log):
    deadline = time.monotonic() + 300
    while text not in log():
        assert time.monotonic() < deadline, f"no {text!r} in: {log()}"
        time.sleep(0.1)


@pytest.fixture
def isolated(tmp_path):
    """Starts a command under the listener, in a home of its own, and gives the process and its log."""
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    # The machine's own resolver can be reached through a socket file, in any network namespace.
    (tmp_path / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files dns\n")
    script = (
        "mount --bind resolv.conf /etc/resolv.conf && mount --bind nsswitch.conf /etc/nsswitch.conf && "
        '{ [ ! -d /run/nscd ] || mount -t tmpfs none /run/nscd; } && ip link set lo up && exec "$@"'
    )
    started = []

    def start(name, *command):
        (home := tmp_path / "homes" / name).mkdir(parents=True)
        # No switch for telemetry, no proxy, and no CI variable, under which ONNX Runtime keeps quiet.
        env = {key: os.environ[key] for key in ("PATH", "PYTHONPATH") if key in os.environ}
        env |= {"HOME": str(home), "TORCHCRATE_CACHE": str(tmp_path / "cache")}
        words = ["unshare", "--net", "--mount", "sh", "-c", script, "sh", sys.executable, LISTENER, *command]
        with (log := tmp_path / f"{name}.log").open("w") as out:
            options = {"stdout": out, "stderr": out, "start_new_session": True}
            started.append(subprocess.Popen(words, cwd=tmp_path, env=env, **options))
        return started[-1], log.read_text

    yield start
    for process in started:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@needs_root
def test_the_builder_stays_quiet(isolated, tmp_path):
    logs = {}

    def run(name, *command):
        process, logs[name] = isolated(name, *command)
        assert process.wait() == 0, logs[name]()

    program = f"import torchcrate; torchcrate.export({TINY!r}, format='onnx', device='cpu', image_size=32)"
    run("api", sys.executable, "-c", program)
    [folder] = {file.parent for file in (tmp_path / "out").rglob("*.onnx")}
    _, logs["serve"] = isolated("serve", *TORCHCRATE, "serve", folder, "--json")
    run("predict", *TORCHCRATE, "predict", folder, CAT)
    run("export", *TORCHCRATE, "export", *SMALL_FACTORY, "--batch-size", "2")
    run("bench", *TORCHCRATE, "bench", *SMALL_FACTORY, "--repeats", "1")
    wait_for('"url"', logs["serve"])
    wait_for(HOME_CALL, isolated("bare", sys.executable, "-c", BARE)[1])

    calling = [name for name, log in logs.items() if "asked " in log()]
    identified = {file.relative_to(tmp_path / "homes").parts[0] for file in tmp_path.rglob("deviceid")}
    assert (calling, identified) == ([], {"bare"})


@needs_root
def test_openvino_stays_quiet_where_pip_has_installed_its_telemetry(isolated, tmp_path, monkeypatch):
    install = ["install", "--quiet", "--no-deps", f"--target={tmp_path / 'pip'}", "openvino-telemetry"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "pip"), prepend=os.pathsep)
    ours, log = isolated("export", *TORCHCRATE, "export", *SMALL_FACTORY, "--runtime", "openvino")
    assert ours.wait() == 0, log()
    bare = isolated("bare", sys.executable, "-c", "import openvino, time; time.sleep(3600)")[1]
    wait_for("asked www.google-analytics.com", bare)

    assert "asked " not in log()
    assert [folder.parent.name for folder in tmp_path.glob("homes/*/intel")] == ["bare"]


def test_hugging_face_is_told_too(monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
    program = "import torchcrate, huggingface_hub.constants as c; print(c.HF_HUB_DISABLE_TELEMETRY)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


@pytest.mark.engine
def test_an_image_stays_quiet(engine, small):
    with ExitStack() as stack:

        def start(until, *command):
            options = containers.offline(["python3", "-c", LISTENER.read_text(), *command])
            container = stack.enter_context(
                containers.created(engine, small["image"], **options, dns=["127.0.0.1"], user="0")
            )
            containers.start(container)
            wait_for(until, lambda: container.logs().decode())
            return container

        def did(container):
            identified = any(change["Path"].endswith("/deviceid") for change in container.diff() or [])
            return b"asked " in container.logs(), identified

        server = start('"ready"', "serve")
        own_command = start("imported", "python3", "-c", BARE)
        bare = start(HOME_CALL, "env", "-u", "ORT_DISABLE_TELEMETRY", "python3", "-c", BARE)
        assert [did(server), did(own_command), did(bare)] == [(False, False), (False, False), (True, True)]
