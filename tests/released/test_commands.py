"""The commands: their flags, arguments, defaults and variables, and their make targets."""

import json
import os
import re
import shutil
import subprocess

import click
import pytest

from tests.released.support import HERE, as_released, each, run
from tests.released.values import SETTINGS
from torchcrate.builder.cli import cli

COMMANDS = [
    *("export", "render", "image", "smoke", "lock", "predict", "serve", "run", "push", "inspect", "save"),
    *("manifests", "deploy", "undeploy", "compare", "bench", "tune", "doctor", "clean", "completion"),
]
OTHER_TARGETS = ["help", "setup", "engine", "lint", "benchmark", "requirements"]
OTHER_TARGETS += ["test", "test-quick", "test-cluster", "test-gpu"]
MAKEFILE = HERE.parent.parent / "Makefile"
# The variables of the parameters that are not settings.
VARIABLES = {
    ("export", "--config"): ["TORCHCRATE_CONFIG"],
    ("render", "--context"): ["TORCHCRATE_BUILD_CONTEXT"],
    ("predict", 0): ["FOLDER"],
    ("predict", 1): ["PICTURE"],
    ("predict", "--top-k"): ["TOP_K"],
    ("predict", "--min-score"): ["MIN_SCORE"],
    ("predict", "--draw"): ["DRAW"],
    ("serve", 0): ["FOLDER"],
    ("save", "--archive"): ["ARCHIVE", "TORCHCRATE_ARCHIVE"],
    ("compare", 0): ["A"],
    ("compare", 1): ["B"],
    ("compare", "--ignore"): ["IGNORE"],
    ("compare", "--allow-pickle"): ["ALLOW_PICKLE", "TORCHCRATE_ALLOW_PICKLE"],
    ("tune", "--max-latency-ms"): ["MAX_LATENCY_MS", "TORCHCRATE_MAX_LATENCY_MS"],
}


def parameters(name):
    """A command's options by flag, and its arguments by position."""
    params = cli.get_command(click.Context(cli), name).params
    options = [param for param in params if isinstance(param, click.Option)]
    found = {flag: option for option in options for flag in (*option.opts, *option.secondary_opts)}
    return found | dict(enumerate(param for param in params if isinstance(param, click.Argument)))


def described(param):
    if isinstance(param, click.Argument):
        return "one" if param.nargs == 1 else "several"
    return "switch" if param.is_flag else "values" if param.multiple else "value"


def default_of(param):
    if isinstance(param.default, str | int | float) and not isinstance(param.default, bool):
        return str(param.default)
    shown = re.search(r"\[default: (.*?)\]", getattr(param, "help", None) or "")
    return shown and shown[1]


def test_flags_arguments_and_defaults():
    assert set(COMMANDS) <= set(cli.list_commands(click.Context(cli)))
    found = {name: parameters(name) for name in COMMANDS}
    as_released("flags", {name: {key: described(p) for key, p in found[name].items()} for name in found})
    defaults = {name: {key: default_of(p) for key, p in found[name].items()} for name in found}
    as_released("defaults", {name: {k: v for k, v in defaults[name].items() if v} for name in found})


def test_no_command_needs_more_than_it_did():
    needed = {"smoke": {0}, "predict": {0, 1}, "serve": {0}, "inspect": {0}, "compare": {0, 1}}
    needed["completion"] = {0}
    for name in COMMANDS:
        assert {key for key, param in parameters(name).items() if param.required} <= needed.get(name, set())


def test_every_setting_is_a_flag_of_deploy():
    assert {f"--{key.replace('_', '-')}" for key in SETTINGS} <= parameters("deploy").keys()


def read(command, key, monkeypatch, variables):
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        return parameters(command)[key].resolve_envvar_value(click.Context(cli))


def test_variables_of_other_parameters(monkeypatch):
    for (command, key), names in VARIABLES.items():
        for name in names:
            assert read(command, key, monkeypatch, {name: "7"}) == "7", (command, name)


@pytest.mark.parametrize("name", ["URL", "CLIENTS", "DURATION", "PICTURE", "REPEATS"])
def test_benchs_variables_are_prefixed_or_make_arguments(name, monkeypatch):
    flag = f"--{name.lower()}"
    assert read("bench", flag, monkeypatch, {f"TORCHCRATE_{name}": "7"}) == "7"
    assert read("bench", flag, monkeypatch, {name: "7", "TORCHCRATE_MAKE_ARGUMENTS": name}) == "7"
    assert read("bench", flag, monkeypatch, {name: "7"}) is None


def test_help_version_and_bad_input():
    assert "export" in run("-h").stdout
    assert re.search(r"\d+\.\d+\.\d+", run("--version").stdout)
    assert run("export", "--model", "resnet50", "--batch-size", "many", status=2).stdout == ""


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion(shell):
    assert "_TORCHCRATE_COMPLETE" in run("completion", shell).stdout


@pytest.fixture
def make(tmp_path):
    """The Makefile alone, with a `torchcrate` that notes its words and variables. Setting up is skipped."""
    shutil.copy(MAKEFILE, tmp_path)
    (tmp_path / "rest.mk").write_text(".DEFAULT:\n\t@:\n")
    command = tmp_path / ".venv" / "bin" / "torchcrate"
    command.parent.mkdir(parents=True)
    command.write_text("#!/bin/sh\nprintf '%s\\n' \"$@\" >words\nenv >variables\n")
    command.chmod(0o755)

    def make(*words):
        options = ["--ignore-errors", "--file=Makefile", "--file=rest.mk"]
        subprocess.run(
            ["make", *options, *words], env={"PATH": os.environ["PATH"]}, capture_output=True, check=True
        )
        given, variables = ((tmp_path / name).read_text().splitlines() for name in ("words", "variables"))
        return given, dict(line.split("=", 1) for line in variables if "=" in line)

    return make


def test_each_command_is_a_make_target(make):
    for name in COMMANDS[:-1]:
        words, _ = make(name, "JSON=1", "VERBOSE=1", "ARGS=--more")
        assert words[0] == name
        assert {"--json", "--verbose", "--more"} <= set(words)


def test_make_passes_its_arguments_on(make):
    given = {key.upper(): values[0] for key, values in SETTINGS.items()}
    _, variables = make("deploy", *(f"{name}={value}" for name, value in given.items()))
    assert given.items() <= variables.items()
    assert set(given) <= set(variables["TORCHCRATE_MAKE_ARGUMENTS"].split())


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("export CONFIG=a", "export --config a"),
        ("render CONTEXT=a", "render --context a"),
        ("manifests CONTEXT=a", "manifests --kube-context a"),
        ("deploy CONTEXT=a", "deploy --kube-context a"),
        ("undeploy CONTEXT=a", "undeploy --kube-context a"),
        ("smoke IMAGE=a", "smoke a"),
        ("inspect IMAGE=a", "inspect a"),
    ],
)
def test_make_arguments_that_become_words(make, words, expected):
    assert make(*words.split())[0] == expected.split()


def test_other_make_targets():
    for target in OTHER_TARGETS:
        command = ["make", "--dry-run", target]
        result = subprocess.run(
            command, cwd=MAKEFILE.parent, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr


def test_clean_reports_on_the_cache_that_the_variable_names(tmp_path, no_engine):
    folder = tmp_path / "cache" / "wheels"
    folder.mkdir(parents=True)
    tag = "Signature: 8a477f597d28d172789f06886806bc55\n# Made by torchcrate.\n"
    (folder / "CACHEDIR.TAG").write_text(tag)
    told = json.loads(run("clean", "--dry-run", "--json", env={"TORCHCRATE_CACHE": folder.parent}).stdout)
    as_released("clean", each(next(item for item in told["items"] if item["name"] == str(folder))))
