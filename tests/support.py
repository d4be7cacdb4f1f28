"""Shared by the tests of every part."""

import json
import os
import pickle
import pkgutil
import socket
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parent.parent
CAT = REPOSITORY / "builder" / "sample" / "cat.png"
TORCHCRATE = [sys.executable, "-m", "torchcrate.builder.cli"]

# From timm's own resnet50.a1_in1k and its own transform.
REFERENCE = {"Egyptian cat": 0.6498, "tabby": 0.1702, "tiger cat": 0.1504}


def torchcrate(*arguments, cwd=None, env=None, status=0):
    """Run the command as a user does. `status=None` accepts any exit status."""
    result = subprocess.run(
        [*TORCHCRATE, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        capture_output=True,
        text=True,
    )
    assert status in (None, result.returncode), f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def torchcrate_json(*arguments, **options):
    return json.loads(torchcrate(*arguments, "--json", **options).stdout)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def call_here(target, *arguments, **_environment):
    """Stands in for `worker.call`. This process has imported torch already."""
    return pkgutil.resolve_name(target)(*pickle.loads(pickle.dumps(arguments)))
