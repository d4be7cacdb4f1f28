"""push, inspect and save as a user runs them."""

import json
import logging
import re
from contextlib import suppress

import pytest
from docker.errors import APIError

from tests.image.support import OTHER_WEIGHTS, SMALL
from tests.registry.images import raw_manifest, skopeo, tags_of
from tests.registry.proxy import refusal
from tests.support import torchcrate, torchcrate_json
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.image import save
from torchcrate.builder.image.engine import docker_api
from torchcrate.builder.reference import Reference
from torchcrate.builder.registry import oci
from torchcrate.builder.settings.resolve import from_keywords, resolve
from torchcrate.builder.workflows import push, report


@pytest.fixture
def never_built(tmp_path, home):
    """Settings whose model leaves a trace if it is so much as imported."""
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')\ndef make(): pass\n")
    yield lambda **more: from_keywords(
        {"model": f"{tmp_path}/net.py:make", "out_dir": tmp_path / "out", **more}
    )
    assert not (tmp_path / "imported").exists()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"registry": None}, "REGISTRY is not set"),
        ({"cosign_key": "absent.key"}, "COSIGN_KEY: there is no such file"),
        ({"mount_from": "example.test/team/net"}, "another registry"),
    ],
)
def test_bad_input_is_refused_before_any_work(settings, words, never_built, proxy):
    with pytest.raises(InputError, match=words):
        push.push_image(never_built(**{"registry": proxy.host, **settings}))
    assert proxy.requests == []


def test_a_missing_login_is_found_before_the_build(never_built, secured_registry):
    with pytest.raises(StepError, match="not logged in"):
        push.push_image(never_built(registry=secured_registry.host, registry_ca=secured_registry.ca))


def test_a_missing_repository_is_found_before_the_build(never_built, proxy):
    proxy.inject(lambda request: request.method == "POST", refusal(404, "NAME_UNKNOWN"))
    with pytest.raises(StepError, match="create the repository"):
        push.push_image(never_built(registry=proxy.host))


def test_an_archives_place_is_checked(tmp_path):
    (file := tmp_path / "earlier.tar").touch()
    for path in (file, tmp_path, tmp_path / "new/folder/image.tar"):
        save.check_destination(path)
    with pytest.raises(InputError, match="not a writable folder"):
        save.check_destination(file / "image.tar")


@pytest.mark.slow
def test_inspect_refuses_what_is_no_name():
    assert "not an image's name" in torchcrate("inspect", "Net:1+cu130", status=2).stderr


def test_a_key_given_as_text_is_not_shown(caplog):
    kind = "ENCRYPTED SIGSTORE PRIVATE KEY"
    key = f"-----BEGIN {kind}-----\nc2VjcmV0\n-----END {kind}-----"
    with caplog.at_level(logging.INFO):
        [settings] = resolve(["push"], {}, {"COSIGN_KEY": key}, None)

    assert settings.push.cosign_key == key
    assert "COSIGN_KEY" in caplog.text
    assert "c2VjcmV0" not in caplog.text + report.next_command("deploy", settings)


@pytest.fixture
def local(team):
    """The engine; images with `team` in their name are removed afterwards."""
    yield (connected := docker_api.connect())
    for image in connected.client.api.images():
        for name in (image["RepoTags"] or []) + (image["RepoDigests"] or []):
            if team in name:
                with suppress(APIError):
                    connected.client.api.remove_image(name)


@pytest.mark.engine
def test_from_a_build_to_a_registry_and_an_archive(local, proxy, team, tmp_path):
    def run(command, *words, **options):
        return torchcrate(command, *SMALL, "--tag", team, *words, cwd=tmp_path, **options)

    registry = ("--registry", f"{proxy.host}/{team}")
    built = json.loads(run("image", *OTHER_WEIGHTS, "--json").stdout)
    name = f"{proxy.host}/{team}/{built['image']}"
    assert "passed on cpu" in torchcrate("inspect", built["image"]).stdout

    # A forgotten setting changes nothing, here or in the registry.
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    refused = run("push", *registry, status=2)
    assert refused.stdout == ""
    assert built["weights"]["sha256"][:12] in refused.stderr
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before
    assert local.find(name) is None
    assert not any(request.uploads or request.writes_manifest for request in proxy.requests)

    planned = run("manifests", *OTHER_WEIGHTS, *registry).stdout
    printed = run("push", *OTHER_WEIGHTS, *registry).stdout
    assert re.fullmatch(rf"{Reference.parse(name).name}@sha256:[0-9a-f]{{64}}\n", printed)
    assert printed.endswith(f"@{oci.digest_of(raw_manifest(name))}\n")
    assert printed.strip() in planned

    proxy.requests.clear()
    again = json.loads(run("push", *OTHER_WEIGHTS, *registry, "--json").stdout)
    assert (again["reference"], again["image"], again["smoke"]["passed"]) == (printed.strip(), name, True)
    assert proxy.writes == []

    found = torchcrate_json("inspect", printed.strip())
    assert (found["location"], found["smoke"], found["method"]) == ("remote", built["smoke"], built["method"])
    components = {item["name"] for item in torchcrate_json("inspect", name, "--sbom")["components"]}
    assert {"libc6", "onnxruntime", built["name"]} <= components

    archive = tmp_path / run("save", *OTHER_WEIGHTS).stdout.strip()
    listed = json.loads(skopeo("inspect", "--config", f"docker-archive:{archive}"))["rootfs"]["diff_ids"]
    archive.unlink()
    assert listed == [layer["diff_id"] for layer in built["layers"]]

    replaced = json.loads(run("push", *registry, "--replace", "--json").stdout)
    assert replaced["transfer"]["uploaded"] == 2
    assert tags_of(Reference.parse(name).name) >= {*again["tags"], *replaced["tags"]}


@pytest.mark.engine
def test_a_matrix_goes_on_after_a_failure(local, proxy, team, tmp_path):
    proxy.inject(lambda request: request.writes_manifest, refusal(400, "MANIFEST_INVALID"), times=1)
    registry = ("--registry", f"{proxy.host}/{team}")
    result = torchcrate("push", *SMALL, *registry, "--batch-size", "2,1", "--json", cwd=tmp_path, status=1)

    failed, pushed = map(json.loads, result.stdout.splitlines())
    assert "MANIFEST_INVALID" in failed["error"]
    assert pushed["reference"].endswith(oci.digest_of(raw_manifest(pushed["image"])))
    assert pushed["transfer"]["uploaded"] <= 2
    assert "1 of 2 variants failed" in result.stderr
