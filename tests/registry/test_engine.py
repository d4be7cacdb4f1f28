"""What needs an engine but no build: the guard, pushing through the engine, pulling, and archives."""

import json
from contextlib import suppress
from dataclasses import replace

import pytest
from docker.errors import NotFound

from tests.registry.images import RECIPE, raw_manifest, send, skopeo, small_image, tags_of
from tests.registry.proxy import refusal
from tests.registry.servers import write_login
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.image import save
from torchcrate.builder.image.engine import docker_api
from torchcrate.builder.image.engine.archive import docker_archive
from torchcrate.builder.reference import Reference
from torchcrate.builder.registry import inspection, oci
from torchcrate.builder.settings.push import PushSettings
from torchcrate.builder.workflows import replace_guard

pytestmark = pytest.mark.engine


@pytest.fixture
def local(request, monkeypatch):
    """The user's engine, which a context under the real HOME may name."""
    connected = docker_api.connect()
    monkeypatch.setattr(docker_api, "connect", lambda: connected)
    request.getfixturevalue("home")
    return connected


@pytest.fixture
def made(local, tmp_path):
    """`small_image`, removed from the engine afterwards."""
    images = []

    def make(name, **model):
        images.append(image := small_image(tmp_path, name, **model))
        return image

    yield make
    for image in images:
        for name in (image.id, str(image.reference)):
            with suppress(NotFound):
                local.client.api.remove_image(name, force=True)


@pytest.fixture
def built(local, made):
    def build(name, **model):
        image = made(name, **model)
        image = replace(image, id=local.load(docker_archive(image.content)))
        local.tag(image.id, image.reference)
        return image

    return build


@pytest.mark.parametrize("prefix", ["", "example.test/team/"])
def test_other_weights_or_another_recipe_are_refused(prefix, built, made, team):
    target = Reference.parse(f"example.test/team/{team}:gpu-224-1")
    replace_guard.refuse_other_model(target, made(team).export)
    replace_guard.refuse_other_model(target, built(prefix + team, weights="tuned").export)

    with pytest.raises(InputError, match=r"(?s)image has hf:team/tuned.*give hf:team/first.*CHECKPOINT"):
        replace_guard.refuse_other_model(target, made(team).export)
    other = made(team, weights="tuned", recipe=replace(RECIPE, interpolation="bicubic"))
    with pytest.raises(InputError, match="interpolation: the image has bilinear, the settings give bicubic"):
        replace_guard.refuse_other_model(target, other.export)


@pytest.mark.parametrize("prefixes", [("", "example.test/"), ("example.test/", "")])
def test_the_image_built_last_decides(prefixes, built, team):
    target = Reference.parse(f"example.test/{team}:gpu-224-1")
    old, new = built(prefixes[0] + team), built(prefixes[1] + team, weights="tuned")

    replace_guard.refuse_other_model(target, new.export)
    with pytest.raises(InputError, match="other weights"):
        replace_guard.refuse_other_model(target, old.export)


def test_a_new_tag_is_compared_with_the_default_one(built, made, team, caplog):
    target = Reference.parse(f"example.test/{team}:v1")
    replace_guard.refuse_other_model(target, built(team, weights="tuned").export)
    assert "CHECKPOINT" not in caplog.text
    replace_guard.refuse_other_model(target, made(team).export)
    assert f"{team}:gpu-224-1 was built from other weights" in caplog.text and "hf:team/tuned" in caplog.text


def test_the_engine_pulls_what_was_uploaded(local, made, open_registry, team):
    pushed = send(made(f"{open_registry.host}/{team}/net"))
    local.pull(pushed.reference, "linux/amd64")
    pulled = local.get(str(pushed.reference))
    local.client.api.remove_image(str(pushed.reference))

    assert pulled["RootFS"]["Layers"] == [layer.diff_id for layer in pushed.image.content.layers]
    assert docker_api.labels_of(pulled) == pushed.image.labels


def test_the_engine_pushes_with_the_login(local, built, token_proxy, tokens, home, team):
    write_login(home / "run/containers/auth.json", token_proxy.host)
    image = replace(built(f"{token_proxy.host}/{team}/net"), content=None)
    pushed = send(image)

    assert {request.headers["User-Agent"].partition("/")[0] for request in token_proxy.layer_uploads} <= {
        "docker",
        "containers",
    }
    assert len(token_proxy.layer_uploads) == 4
    found = inspection.inspect(image.reference, PushSettings(), remote=True)
    assert (found.digest, found.labels, found.smoke) == (pushed.reference.digest, image.labels, image.smoke)
    assert local.get(image.id)["RepoTags"] == [str(image.reference)]

    token_proxy.requests.clear()
    assert send(image).reference == pushed.reference
    assert token_proxy.writes == []


def test_the_engine_pushes_where_a_missing_tag_is_forbidden(built, proxy, team):
    """As on Artifactory."""
    image = built(f"{proxy.host}/{team}/net")
    fault = proxy.inject(lambda request: "/manifests/" in request.path, refusal(403, "UNAUTHORIZED"), times=1)
    pushed = send(image, push_with="engine")

    assert not fault.left
    assert oci.digest_of(raw_manifest(image.reference)) == pushed.reference.digest


def test_a_failure_inside_the_engines_stream_fails_the_push(local, built, proxy, team):
    image = built(f"{proxy.host}/{team}/net")
    proxy.inject(lambda request: request.writes_manifest, refusal(403, "DENIED", "quota exceeded"))
    with pytest.raises(StepError, match=r"The engine could not push .* no room"):
        send(image, push_with="engine")
    assert local.get(image.id)["RepoTags"] == [str(image.reference)]

    proxy.faults.clear()
    pushed = send(image, push_with="engine")
    assert tags_of(image.reference.name) > set(pushed.tags)
    assert oci.digest_of(raw_manifest(image.reference)) == pushed.reference.digest


@pytest.mark.parametrize("by_engine", [False, True])
def test_an_archive_is_read_by_the_engine_and_by_skopeo(by_engine, local, built, team, tmp_path):
    image = built(f"example.test/{team}")
    path = tmp_path / "new földer/an image.tar"
    save.write(replace(image, content=None) if by_engine else image, path)
    local.client.api.remove_image(image.id, force=True)

    assert list(path.parent.iterdir()) == [path]
    assert json.loads(skopeo("inspect", f"docker-archive:{path}"))["Labels"] == image.labels
    local.load(iter([path.read_bytes()]))
    assert docker_api.labels_of(local.get(str(image.reference))) == image.labels


def test_a_failed_save_keeps_the_earlier_archive(made, team, tmp_path):
    (path := tmp_path / "out/image.tar").parent.mkdir()
    path.write_text("earlier")
    with pytest.raises(StepError, match="save"):
        save.write(replace(made(team), content=None), path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["earlier"]
