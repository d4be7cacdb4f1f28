"""A real server process on loopback."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

IMAGE_COMMAND = [sys.executable, "-m", "torchcrate.serving.main"]
RIGGED = [sys.executable, Path(__file__).with_name("rigged.py")]
PATIENCE = 180


def until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


class Server:
    def __init__(self, command, work, variables):
        self.work = work
        variables = {"SWITCHES": work, **{f"TORCHCRATE_{name.upper()}": v for name, v in variables.items()}}
        with (work / "stdout").open("w") as stdout, (work / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env={**os.environ, **{name: str(value) for name, value in variables.items()}},
                stdout=stdout,
                stderr=stderr,
                cwd=work,
            )

    @cached_property
    def port(self):
        return self.wait_for("listening")["port"]

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @cached_property
    def http(self):
        return httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False, verify=False)

    def output(self, stream="stderr"):
        return (self.work / stream).read_text()

    def events(self, name):
        lines = (line for line in self.output().split("\n")[:-1] if line.startswith("{"))
        return [entry for entry in map(json.loads, lines) if entry["event"] == name]

    def wait_for(self, name):
        until(lambda: self.events(name) or self.process.poll() is not None)
        assert self.events(name), self.output()
        return self.events(name)[0]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def begin(self, body, path="/predict", headers=None, method="POST"):
        """Send a request, and leave its answer to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request(method, path, body, headers or {})
        return connection

    @contextmanager
    def busy(self, picture):
        """Hold a rigged server's model inside its run of `picture`."""
        (self.work / "held-run").unlink(missing_ok=True)
        (self.work / "hold-run").touch()
        try:
            first = self.begin(picture)
            until((self.work / "held-run").exists)
            yield first
        finally:
            (self.work / "hold-run").unlink()

    def wait_until_queued(self, count):
        until(lambda: self.metric("torchcrate_queue_depth") == count)

    def close(self):
        self.process.terminate()
        if "http" in vars(self):
            self.http.close()
        try:
            self.process.wait(20)
        finally:
            self.process.kill()


def finish(connection):
    """The status and JSON of a request that `begin` sent."""
    response = connection.getresponse()
    answer = json.loads(response.read())
    connection.close()
    return response.status, answer


@contextmanager
def started(folder, work, command=IMAGE_COMMAND, wait=True, **variables):
    server = Server([*command, folder], work, {"host": "127.0.0.1", "port": 0, **variables})
    try:
        if wait:
            server.wait_for("ready")
        yield server
    finally:
        server.close()


def failure_of(folder, work, **variables):
    with started(folder, work, wait=False, **variables) as server:
        assert server.process.wait(PATIENCE) == 1
        assert not server.events("ready") and "Traceback" not in server.output()
        return server.wait_for("failed")["reason"]


def peak_memory(server):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) * 1024
