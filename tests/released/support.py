"""Running the product as a user does, and comparing what it gives with what the release gave."""

import base64
import hashlib
import io
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

from torchcrate.builder.cli import cli

HERE = Path(__file__).parent
STORED = HERE / "0.1.0"
FOLDERS = STORED / "folders"
PICTURE = HERE / "picture.png"
FACTORY = f"{HERE / 'models.py'}:classification"
SCRIPTED = FOLDERS / "classification-torchscript" / "classification_gpu_16_2.pt"
TASKS = ("classification", "detection", "segmentation", "raw")
FORMATS = ("torchscript", "export", "onnx")
COMMAND = [sys.executable, "-m", "torchcrate.builder.cli"]


def environment(variables=None):
    return {**os.environ, **{name: str(value) for name, value in (variables or {}).items()}}


def run(*words, env=None, status=0):
    """`status` is the exit status, or a tuple of those that will do."""
    result = subprocess.run(
        [*COMMAND, *map(str, words)], env=environment(env), capture_output=True, text=True
    )
    allowed = status if isinstance(status, tuple) else (status,)
    assert result.returncode in allowed, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def run_json(*words, **options):
    return json.loads(run(*words, "--json", **options).stdout)


def invoke(*words, env=None):
    """The same in this process, for quick commands that are run many times."""
    result = CliRunner().invoke(cli, list(map(str, words)), env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@contextmanager
def started(*words, log, env=None):
    """The first line of JSON from a command that serves until it is stopped."""
    with log.open("w") as errors:
        command = [*COMMAND, *map(str, words), "--json"]
        process = subprocess.Popen(command, env=environment(env), stdout=subprocess.PIPE, stderr=errors)
    with process:
        try:
            line = process.stdout.readline()
            assert line, log.read_text()
            yield json.loads(line)
        finally:
            process.terminate()
    assert process.returncode == 0, log.read_text()


def recorded(name):
    return json.loads((STORED / "recorded" / f"{name}.json").read_bytes())


def as_released(name, found):
    """`found` holds all that the release gave under this name."""
    text = json.dumps(found, indent=1)
    path = STORED / "recorded" / f"{name}.json"
    if os.environ.get("RECORD_RELEASE") and not path.exists():
        path.write_text(text + "\n")
    assert_holds(json.loads(text), recorded(name), name)


def assert_holds(found, wanted, where="result"):
    """Objects may have gained keys, and a null may have gained a value. All else is the same."""
    if isinstance(wanted, dict):
        assert isinstance(found, dict), f"{where} is no longer an object: {found!r}"
        for key, value in wanted.items():
            assert key in found, f"{where} has lost {key!r}"
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(wanted, list):
        assert isinstance(found, list), f"{where} is no longer a list: {found!r}"
        assert not wanted or len(found) == len(wanted), f"{where} was {wanted!r}, and is {found!r}"
        for index, value in enumerate(wanted):
            assert_holds(found[index], value, f"{where}[{index}]")
    elif wanted is not None:
        # Boxes are rounded to a hundredth of a pixel, and another CPU may round the other way.
        margin = (
            0.011 if ".box[" in where or ".torchserve[" in where or where.endswith((".x", ".y")) else 2e-4
        )
        expected = pytest.approx(wanted, abs=margin) if isinstance(wanted, float) else wanted
        assert found == expected, f"{where} was {wanted!r}, and is {found!r}"


def each(names):
    """A set in the form that `assert_holds` lets grow."""
    return dict.fromkeys(sorted(names), True)


def _without_prose(key, value):
    """A run may have nothing to remark."""
    return [] if key == "notes" and isinstance(value, list) else value


def shape(value):
    """The keys and types of JSON, without its values. A list is known by its first item."""
    if isinstance(value, dict):
        return {key: shape(_without_prose(key, item)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [shape(item) for item in value[:1]]
    if value is None:
        return None
    return {bool: "boolean", int: "number", float: "number", str: "text"}[type(value)]


def decoded(answer):
    """An answer with each PNG replaced by a hash of its pixels, which do not depend on the encoder."""
    if isinstance(answer, dict):
        return {key: decoded(value) for key, value in answer.items()}
    if isinstance(answer, list):
        return list(map(decoded, answer))
    if isinstance(answer, str) and answer.startswith("iVBORw0KGgo"):
        picture = Image.open(io.BytesIO(base64.b64decode(answer)))
        return f"{picture.mode} {picture.size} {hashlib.sha256(picture.tobytes()).hexdigest()[:16]}"
    return answer


def attributes_as_released(name, result, without=()):
    """The same for a Python result, whose attributes may be fields or properties."""
    known = None if os.environ.get("RECORD_RELEASE") else recorded(name)
    as_released(name, _attributes(result, known, without))


def _attributes(value, known, without):
    """Only the `known` ones are read, where there are any."""
    if isinstance(value, list | tuple):
        first = known[0] if isinstance(known, list) and known else None
        return [_attributes(item, first, without) for item in value[:1]]
    if isinstance(value, Path | bytes):
        return "path" if isinstance(value, Path) else "bytes"
    if value is None or isinstance(value, str | int | float):
        return shape(value)
    if isinstance(value, Mapping):
        return shape({key: item for key, item in value.items() if key not in without})
    if not isinstance(known, dict):
        known = dict.fromkeys(name for name in dir(value) if not name.startswith("_") and name not in without)
    members = {name: getattr(value, name) for name in known}
    return {
        name: _attributes(member, known[name], without)
        for name, member in members.items()
        if not callable(member)
    }
