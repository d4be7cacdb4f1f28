import gzip
import json
import random
import tracemalloc
import zlib
from dataclasses import replace

import pytest

from tests.registry.images import assert_reads_back, raw_manifest, send, small_image, tags_of
from tests.registry.proxy import Answer, refusal
from torchcrate.builder.errors import StepError
from torchcrate.builder.image.types import SmokeResult
from torchcrate.builder.registry import compression, forecast, oci
from torchcrate.builder.registry.upload import Transfer

pytestmark = pytest.mark.usefixtures("home")


def counts(pushed):
    return replace(pushed.transfer, uploaded_bytes=0)


def compress_differently(monkeypatch):
    """As another processor may."""
    monkeypatch.setattr(compression, "_LEVEL", 0)


def hide_catalog(proxy):
    proxy.inject(lambda request: "_catalog" in request.path, refusal(404, "UNSUPPORTED"))


def test_an_image_reads_back_under_both_tags(proxy, team, tmp_path):
    image = small_image(tmp_path, f"{proxy.host}/{team}/net:stable")
    pushed = send(image)

    assert pushed.tags == ("stable", f"gpu-224-1-{image.id[7:19]}")
    for tag in pushed.tags:
        assert (
            str(pushed.reference)
            == f"{image.reference.name}@{oci.digest_of(raw_manifest(f'{image.reference.name}:{tag}'))}"
        )
    assert_reads_back(pushed, tmp_path)
    first_manifest = next(request for request in proxy.writes if request.writes_manifest)
    assert not any(request.uploads_layer for request in proxy.writes[proxy.writes.index(first_manifest) :])
    assert proxy.writes[-1].path.endswith("/manifests/stable")


def test_an_old_version_stays_reachable(proxy, team, tmp_path):
    old = send(small_image(tmp_path, name := f"{proxy.host}/{team}/net"))
    new = send(small_image(tmp_path, name, weights="second"))

    assert counts(new) == Transfer(present=2, uploaded=2)
    assert oci.digest_of(raw_manifest(f"{name}:gpu-224-1")) == new.reference.digest
    assert (
        oci.digest_of(raw_manifest(f"{name}:{old.tags[1]}")) == old.reference.digest != new.reference.digest
    )


def test_an_unchanged_push_writes_and_compresses_nothing(proxy, team, tmp_path, new_machine):
    image = small_image(tmp_path, f"{proxy.host}/{team}/net")
    first = send(image)
    proxy.requests.clear()
    new_machine()
    for layer in image.content.layers:
        layer.path.unlink()

    assert send(image).reference == first.reference
    assert proxy.writes == []


@pytest.mark.parametrize("found_by", ["cache", "catalog", "index", "mount_from"])
def test_a_second_model_mounts_the_runtime(found_by, proxy, team, tmp_path, new_machine, monkeypatch):
    if found_by != "catalog":
        hide_catalog(proxy)
    send(
        small_image(tmp_path, f"{proxy.host}/{team}/another", runtime="other"),
        sibling_index=found_by == "index",
    )
    send(small_image(tmp_path, f"{proxy.host}/{team}/first"), sibling_index=found_by == "index")
    if found_by != "cache":
        new_machine()
    compress_differently(monkeypatch)
    proxy.requests.clear()

    sources = [f"{proxy.host}/{team}/first"] if found_by == "mount_from" else []
    pushed = send(small_image(tmp_path, f"{proxy.host}/{team}/second"), mount_from=sources)

    assert counts(pushed) == Transfer(mounted=2, uploaded=2)
    assert len(proxy.layer_uploads) == 2
    assert_reads_back(pushed, tmp_path)


def test_a_push_writes_to_no_repository_but_the_one_named(proxy, team, tmp_path):
    hide_catalog(proxy)
    send(small_image(tmp_path, f"{proxy.host}/{team}/net"))

    assert {request.path.split("/")[3] for request in proxy.writes} == {"net"}


def test_the_index_is_written_only_on_request_and_where_there_is_no_catalog(proxy, team, tmp_path):
    send(small_image(tmp_path, f"{proxy.host}/{team}/first"), sibling_index=True)
    hide_catalog(proxy)
    send(small_image(tmp_path, f"{proxy.host}/{team}/second"))
    send(small_image(tmp_path, f"{proxy.host}/{team}/third"), sibling_index=True)

    assert tags_of(f"{proxy.host}/{team}/torchcrate-index") == {"third"}


def test_a_refused_index_or_mount_does_not_stop_the_push(proxy, team, tmp_path):
    send(small_image(tmp_path, f"{proxy.host}/{team}/first"))
    hide_catalog(proxy)
    proxy.inject(lambda request: "torchcrate-index" in request.path, refusal(404, "NAME_UNKNOWN"))
    proxy.inject(
        lambda request: "mount" in request.query,
        lambda request: proxy.forward(replace(request, path=request.path.partition("?")[0])),
    )
    pushed = send(small_image(tmp_path, f"{proxy.host}/{team}/second"), sibling_index=True)

    assert counts(pushed) == Transfer(uploaded=4)
    assert_reads_back(pushed, tmp_path)


def test_another_teams_images_are_not_searched(proxy, team, tmp_path, new_machine):
    send(small_image(tmp_path, f"{proxy.host}/{team}x/first"))
    new_machine()
    assert counts(send(small_image(tmp_path, f"{proxy.host}/{team}/second"))) == Transfer(uploaded=4)


def test_layers_of_an_interrupted_push_are_not_sent_again(proxy, team, tmp_path, new_machine):
    image = small_image(tmp_path, f"{proxy.host}/{team}/net")
    proxy.inject(lambda request: request.writes_manifest, refusal(400, "MANIFEST_INVALID"), times=1)
    with pytest.raises(StepError, match="MANIFEST_INVALID"):
        send(image)
    new_machine()

    assert counts(send(image)) == Transfer(present=4)
    assert len(proxy.layer_uploads) == 4


def test_a_layer_that_the_registry_lost_is_sent_again(proxy, team, tmp_path):
    image = small_image(tmp_path, f"{proxy.host}/{team}/net")
    first = send(image)
    lost = json.loads(raw_manifest(first.reference))["layers"][1]["digest"]
    deletion = replace(proxy.requests[0], method="DELETE", path=f"/v2/{team}/net/blobs/{lost}")
    assert proxy.forward(deletion).status == 202

    again = send(image)
    assert counts(again) == Transfer(present=3, uploaded=1)
    assert_reads_back(again, tmp_path)


def test_immutable_tags_take_the_same_image_again_but_no_other(proxy, team, tmp_path):
    def overwrites(request):
        return (
            request.writes_manifest
            and proxy.forward(replace(request, method="HEAD", body=b"", headers=accept)).status == 200
        )

    accept = {"Accept": ", ".join(oci.MANIFEST_TYPES)}
    proxy.inject(
        overwrites, refusal(400, "TAG_INVALID", "The image tag already exists and cannot be overwritten")
    )
    image = small_image(tmp_path, name := f"{proxy.host}/{team}/net")

    assert send(image).reference == send(image).reference
    on_gpu = replace(image, smoke=SmokeResult(True, "cuda"))
    assert send(on_gpu).reference == send(image).reference
    with pytest.raises(StepError, match=r"(?s)tags there are immutable.*Give a TAG.*net:gpu-224-1-"):
        send(small_image(tmp_path, name, weights="second"))


def test_a_registry_that_takes_only_oci_gets_oci(proxy, team, tmp_path):
    proxy.inject(lambda request: request.headers.get("Content-Type") == oci.DOCKER_MANIFEST, Answer(415))
    pushed = send(small_image(tmp_path, f"{proxy.host}/{team}/net"))

    assert json.loads(raw_manifest(pushed.reference))["mediaType"] == oci.OCI_MANIFEST
    assert_reads_back(pushed, tmp_path)


def test_an_image_that_failed_its_smoke_test_is_not_pushed(proxy, team, tmp_path):
    image = small_image(tmp_path, f"{proxy.host}/{team}/net")
    with pytest.raises(StepError, match="wrong answer"):
        send(replace(image, smoke=SmokeResult(False, "cpu", reason="wrong answer")))
    assert proxy.writes == []


def test_a_push_keeps_the_forecast_digest(proxy, team, tmp_path, new_machine, monkeypatch):
    send(small_image(tmp_path, f"{proxy.host}/{team}/first"))
    new_machine()
    compress_differently(monkeypatch)
    image = small_image(tmp_path, f"{proxy.host}/{team}/second")
    proxy.requests.clear()

    promised = forecast.digest(image.reference.name, image.content)
    assert proxy.requests == []
    assert send(image).reference.digest == promised


def test_a_forecast_that_cannot_be_kept_is_reported(proxy, team, tmp_path, new_machine, monkeypatch, caplog):
    first = send(image := small_image(tmp_path, f"{proxy.host}/{team}/net"))
    new_machine()
    compress_differently(monkeypatch)
    promised = forecast.digest(image.reference.name, image.content)

    assert send(image).reference.digest == first.reference.digest != promised
    assert f"not as {promised}" in caplog.text
    assert forecast.pushed_digest(image.reference.name, image.id) == first.reference.digest


def test_gzip_does_not_depend_on_where_the_compressor_lies_in_memory(tmp_path):
    """Data that repeats its first bytes shows a stray entry in ISA-L's hash table."""
    chance = random.Random(1)
    outputs = {}
    for number in range(200):
        head = chance.randbytes(40)
        echoes = b"".join(head[start : start + 8] + chance.randbytes(9) for start in (18, 17, 16, 2, 1, 0))
        (path := tmp_path / str(number)).write_bytes(head + echoes + bytes(700))
        outputs[path] = set()
    ballast = []
    for _ in range(30):
        ballast += [compression.isal_zlib.compressobj(1), bytes(chance.randrange(99_999))]
        for path, seen in outputs.items():
            seen.add(b"".join(compression.Gzip(path)))

    for path, seen in outputs.items():
        [compressed] = seen
        assert gzip.decompress(compressed) == zlib.decompress(compressed, 31) == path.read_bytes()
        assert compressed[3:8] == bytes(5), "the header holds a name or a time"


@pytest.mark.slow
def test_memory_does_not_grow_with_a_layer(open_registry, team, tmp_path):
    image = small_image(tmp_path, f"{open_registry.host}/{team}/net", runtime_size=60_000_000)
    tracemalloc.start()
    try:
        assert send(image).transfer.uploaded_bytes > 60_000_000
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()
        image.content.layers[1].path.unlink()
