"""The Makefile, with a `torchcrate` that only shows what it was given."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import REPOSITORY


@pytest.fixture
def make(tmp_path):
    checkout = tmp_path / "my chéckout"
    (checkout / ".venv" / "bin").mkdir(parents=True)
    for name in ("Makefile", "pyproject.toml", "requirements.lock"):
        shutil.copy(REPOSITORY / name, checkout)
    (checkout / ".venv" / ".installed").touch()
    command = checkout / ".venv" / "bin" / "torchcrate"
    script = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    command.write_text(f"#!/bin/sh\nexec '{sys.executable}' -c '{script}' \"$@\"\n")
    command.chmod(0o755)

    def make(*words, **variables):
        environment = {"PATH": os.environ["PATH"], **variables}
        result = subprocess.run(
            ["make", *words], cwd=checkout, env=environment, capture_output=True, check=True
        )
        assert not (checkout / "ran").exists()
        return json.loads(result.stdout)

    return make


@pytest.mark.parametrize(
    "text",
    ["$(shell touch ran)", "`touch ran`", "a; touch ran", "'\"; touch ran #", "my modèl 猫.py:f", "a\nb$$c"],
)
def test_values_arrive_as_typed(make, text):
    words, environment = make("inspect", f"MODEL={text}", f"IMAGE={text}", "ARGS=*", TAG=text, JSON="1")
    assert words == ["inspect", "--json", "*", text]
    assert environment["MODEL"] == environment["TAG"] == text


def test_arguments_are_told_from_the_shells_variables(make):
    words, environment = make("render", "MODEL=resnet50", NAME="DESKTOP", CONTEXT="prod")
    assert (words, environment["TORCHCRATE_MAKE_ARGUMENTS"]) == (["render"], "MODEL")
    assert make("render", "CONTEXT=", "CONFIG= ")[0] == ["render"]
    assert make("render", "CONTEXT=a b", "CONFIG=c.yaml")[0] == [
        "render",
        "--config",
        "c.yaml",
        "--context",
        "a b",
    ]
