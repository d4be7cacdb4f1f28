"""Each way to give a setting. A run starts by showing the settings that it was given, as NAME=value."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.released.support import STORED, invoke
from tests.released.values import NOT_BARE, ON, SETTINGS

pytestmark = pytest.mark.usefixtures("empty_cluster", "users_files", "no_engine")
GIVEN = {key: values[0] for key, values in SETTINGS.items()}


def shown(*words, env=None):
    """`undeploy` takes every setting, and builds nothing."""
    said = invoke("undeploy", *words, env=env).stderr
    return {name.lower(): value for name, value in re.findall(r"(?m)^([A-Z_]+)=(.*) \(.*\)$", said)}


def assert_read(found, keys):
    assert set(keys) <= found.keys()
    # A key's text may be hidden, and a switch shown as 1 or as True.
    plain = [key for key in keys if key != "cosign_key" and SETTINGS[key] is not ON]
    assert {key: found[key] for key in plain} == {key: GIVEN[key] for key in plain}


def test_flags():
    flags = {key: f"--{key.replace('_', '-')}" for key in GIVEN}
    words = [flag if SETTINGS[key] is ON else f"{flag}={GIVEN[key]}" for key, flag in flags.items()]
    assert_read(shown(*words), GIVEN)


def test_prefixed_variables():
    found = shown(env={f"TORCHCRATE_{key.upper()}": value for key, value in GIVEN.items()})
    assert_read(found, GIVEN.keys() - {"device"})
    assert "device" not in found  # TORCHCRATE_DEVICE is the server's


def test_bare_variables():
    found = shown(env={key.upper(): value for key, value in GIVEN.items()})
    assert_read(found, GIVEN.keys() - NOT_BARE)
    assert not NOT_BARE & found.keys()


def test_make_arguments():
    variables = {key.upper(): value for key, value in GIVEN.items()}
    assert_read(shown(env={**variables, "TORCHCRATE_MAKE_ARGUMENTS": " ".join(variables)}), GIVEN)


def test_keys_in_the_file():
    Path("torchcrate.yaml").write_text("".join(f"{k}: {json.dumps(v)}\n" for k, v in GIVEN.items()))
    assert_read(shown(), GIVEN)


def test_model_name_is_model():
    assert shown("--model-name", "resnet18")["model"] == "resnet18"
    for variable in ("MODEL_NAME", "TORCHCRATE_MODEL_NAME"):
        assert shown(env={variable: "resnet18"})["model"] == "resnet18"


def test_the_order_of_precedence():
    Path("other.yaml").write_text("name: pets\ntag: file\n")
    variables = {"TORCHCRATE_CONFIG": "other.yaml", "TAG": ""}
    assert shown(env=variables)["tag"] == "file"
    variables["TAG"] = "bare"
    assert shown(env=variables)["tag"] == "bare"
    variables["TORCHCRATE_TAG"] = "prefixed"
    assert shown(env=variables)["tag"] == "prefixed"
    assert shown("--tag", "flag", env=variables)["tag"] == "flag"


@pytest.mark.slow
def test_every_value_is_still_taken():
    for key, values in SETTINGS.items():
        for value in values[1:] if values is not ON or key == "rollback" else ["0"]:
            variables = {"NAME": "pets", "VALIDATE": "pictures", key.upper(): value}
            assert key in shown(env={**variables, "TORCHCRATE_MAKE_ARGUMENTS": " ".join(variables)})


def test_the_stored_file_is_read():
    shutil.copy(STORED / "torchcrate.yaml", ".")
    found = shown("--batch-size", "1")
    assert (found["tag"], found["model"]) == ("1.10", "models.py:classification")
    told = json.loads(invoke("undeploy", "--batch-size", "1", "--json").stdout)
    assert {"name": "pets", "context": "there", "namespace": "vision", "removed": []}.items() <= told.items()
