"""The direct path, the engine's builder, templates, bases and the lock file."""

import json
import os
import subprocess

import pytest

from tests.image.support import (
    OTHER_WEIGHTS,
    SMALL,
    SMALL_TAG,
    build_small,
    derive,
    needs_root,
    remove,
    shell,
    small_cache,
)
from tests.registry.servers import docker_registry
from tests.support import free_port, torchcrate
from torchcrate.builder.image import dockerfile
from torchcrate.builder.image.base import bootstrap
from torchcrate.builder.image.engine import archive
from torchcrate.builder.image.metadata import BASE_LABEL
from torchcrate.builder.reference import Reference

pytestmark = pytest.mark.engine
LISTING = (
    "cd / && find . -xdev -mindepth 1 ! -path './etc/host*' ! -path ./etc/resolv.conf "
    "-printf '%p %y %m %U:%G %l\\n' -type f -exec sha256sum {} +"
)


def described(engine, image):
    config = engine.get(image)["Config"]
    keys = ("Labels", "User", "ExposedPorts", "Cmd", "Entrypoint", "WorkingDir", "Volumes", "StopSignal")
    return (
        {key: config.get(key) or None for key in keys},
        sorted(config["Env"]),
        set(shell(engine, image, LISTING, user="0").splitlines()),
    )


def template(folder, old, new):
    text = dockerfile.BUNDLED.read_text()
    assert text.count(old) == 1
    (folder / "my template").write_text(text.replace(old, new))
    return "--template", folder / "my template"


def test_both_builders_and_a_written_context_give_the_same_image(engine, small, tmp_path, discard):
    by_engine = build_small(tmp_path, "--builder", "docker", "--tag", "test-engine")
    discard += [by_engine["image"], "torchcrate-test:context"]
    assert (small["builder"], by_engine["builder"]) == ("direct", "docker")
    expected = described(engine, small["image"])
    assert described(engine, by_engine["image"]) == expected

    previous = os.umask(0o077)
    try:
        torchcrate("render", *SMALL, "--context", "the contéxt", cwd=tmp_path)
    finally:
        os.umask(previous)
    subprocess.run(
        ["docker", "build", "-q", "-t", "torchcrate-test:context", tmp_path / "the contéxt"], check=True
    )
    assert described(engine, "torchcrate-test:context") == expected


def test_any_label_text_stays_text(engine, small, discard):
    texts = ['a" b="c', "$PATH ${HOME:-x}", "back\\", "it's # not a comment", "猫 `id` \\$", "x\nRUN false"]
    lines = "\n".join(f"LABEL t{number}={dockerfile.quote(text)}" for number, text in enumerate(texts))
    discard.append(image := derive(engine, small["image"], lines))
    labels = engine.get(image)["Config"]["Labels"]
    assert [labels[f"t{number}"] for number in range(len(texts))] == [t.replace("\n", " ") for t in texts]


def test_an_edit_to_the_base_stage_keeps_the_direct_path(engine, small, tmp_path, discard):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "note").write_text("mine")
    words = template(tmp_path, "AS base\n", "AS base\nCOPY files/note /note\nRUN cp /note /copy\n")
    built = build_small(tmp_path, *words, "--tag", "test-base-stage")
    discard.append(built["image"])
    assert built["builder"] == "direct"
    assert shell(engine, built["image"], "cat /copy") == "mine"


def test_an_edit_to_the_final_stage_takes_effect_and_a_bad_one_changes_nothing(
    engine, small, tmp_path, discard
):
    built = build_small(tmp_path, *template(tmp_path, "EXPOSE", "ENV MINE=1\nEXPOSE"), "--tag", "test-edit")
    discard.append(built["image"])
    assert built["builder"] == "docker"
    assert shell(engine, built["image"], "echo $MINE") == "1\n"

    files = {file: file.read_bytes() for file in (tmp_path / built["artifact"]).parent.iterdir()}
    breaking = template(tmp_path, "USER {{ user }}", "RUN rm /model/*.onnx\nUSER {{ user }}")
    words = (*SMALL, *breaking, "--tag", "test-edit", *OTHER_WEIGHTS)
    failed = torchcrate("image", *words, cwd=tmp_path, status=1)
    discard.append(failed.stderr.split()[-2])
    assert "The smoke test failed" in failed.stderr and failed.stdout == ""
    assert engine.get(built["image"])["Id"] == built["image_id"]
    assert {file: file.read_bytes() for file in files} == files


def test_an_explicit_base_never_falls_back(small, tmp_path):
    missing = f"127.0.0.1:{free_port()}/python:3"
    result = torchcrate("image", *SMALL, "--base-image", missing, cwd=tmp_path, status=1)
    assert f"could not pull {missing}" in result.stderr
    assert "ootstrap" not in result.stderr


@needs_root
def test_a_base_without_python_gets_one(engine, small, tmp_path, discard):
    bare = Reference.parse("torchcrate-test:no-python")
    engine.tag(engine.load(archive.docker_archive(bootstrap.bootstrap("linux/amd64", packages=()))), bare)
    assert shell(engine, str(bare), "command -v python3 || echo none") == "none\n"
    built = build_small(tmp_path, "--base-image", bare, "--tag", "test-no-python")
    discard += [built["image"], built["base"]["id"], str(bare)]
    assert built["smoke"]["passed"]
    assert engine.get(built["image"])["Config"]["Labels"][BASE_LABEL] == "bootstrapped"


def test_a_lock_pins_the_wheels_on_a_machine_with_another_cache(small, tmp_path):
    assert torchcrate("lock", *SMALL, cwd=tmp_path).stdout == "torchcrate.lock\n"
    file = tmp_path / "torchcrate.lock"
    text = file.read_text()
    assert "://" not in text
    torchcrate("lock", *SMALL, cwd=tmp_path)
    assert file.read_text() == text

    elsewhere = {"TORCHCRATE_CACHE": small_cache(tmp_path / "cache", small)}
    result = torchcrate("image", *SMALL, "--tag", SMALL_TAG, "--json", cwd=tmp_path, env=elsewhere)
    assert json.loads(result.stdout)["image_id"] == small["image_id"]
    assert "Resolving" not in result.stderr

    uncovered = torchcrate("image", *SMALL, "--platform", "linux/arm64", cwd=tmp_path, status=2)
    assert "Run `torchcrate lock`" in uncovered.stderr
    lock = json.loads(text)
    lock["bases"]["linux/amd64 default"]["layers"] = "other"
    file.write_text(json.dumps(lock))
    assert "not the one in the lock file" in torchcrate("image", *SMALL, cwd=tmp_path, status=1).stderr
    file.write_text(f"<<<<<<< HEAD\n{text}")
    assert "is damaged" in torchcrate("image", *SMALL, cwd=tmp_path, status=2).stderr


def test_a_pulled_base_stays_until_it_is_refreshed(engine, small, tmp_path, discard):
    def publish(image):
        engine.tag(image, Reference.parse(name))
        assert "digest" in engine.client.api.push(name)

    def base_digest(*words):
        built = build_small(tmp_path, "--base-image", name, "--tag", "test-pulled", *words)
        discard.append(built["image_id"])
        return built["base"]["digest"]

    with docker_registry(tmp_path / "registry") as server:
        name = f"{server.host}/base:1"
        discard.append(name)
        first, second = (derive(engine, small["base"]["id"], f"LABEL n={n}") for n in "12")
        publish(first)
        pinned = base_digest()
        publish(second)
        remove(engine, name)
        assert base_digest() == pinned
        assert base_digest("--refresh") not in (pinned, None)
    discard += [first, second]


def test_doctor_runs_a_container(small):
    checks = json.loads(torchcrate("doctor", "--json").stdout)["checks"]
    assert [check["detail"] for check in checks if check["check"] == "platform"] == [
        "ran a linux/amd64 container"
    ]
