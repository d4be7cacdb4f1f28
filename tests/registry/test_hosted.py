"""Hosted registries cannot run here, so the proxy adds their reported behaviour to a real registry."""

import threading
from dataclasses import replace

import pytest

from tests.registry.images import assert_reads_back, raw_manifest, send, small_image, tags_of
from tests.registry.proxy import DROP, Answer, refusal
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.image.types import SmokeResult
from torchcrate.builder.registry import inspection, oci, sbom, verification_report
from torchcrate.builder.settings.push import PushSettings
from torchcrate.builder.settings.resolve import from_keywords
from torchcrate.builder.workflows import push

pytestmark = pytest.mark.usefixtures("home")

# sigstore/cosign#2973
FORBIDDEN = refusal(403, "UNAUTHORIZED", "The client does not have permission for manifest")
# aws/containers-roadmap#2783; the words are from opcr-io/policy#149.
REJECTED = refusal(
    405,
    "UNSUPPORTED",
    "Invalid parameter at 'ImageManifest' failed to satisfy constraint: 'Invalid JSON syntax'",
)


@pytest.fixture
def artifactory(proxy):
    """403 for what is missing. google/go-containerregistry#1691 reports it of tags; here it holds for all."""

    def read(request):
        answer = proxy.forward(request)
        return FORBIDDEN if answer.status == 404 else answer

    proxy.inject(lambda request: request.method in ("GET", "HEAD"), read)


def remote(reference):
    return inspection.inspect(reference, PushSettings(), remote=True)


def deny(proxy, applies):
    """Before every other fault."""
    proxy.inject(applies, FORBIDDEN)
    proxy.faults.insert(0, proxy.faults.pop())


def reads_manifest(request):
    return request.method in ("GET", "HEAD") and "/manifests/" in request.path


def tagged(image):
    return oci.digest_of(raw_manifest(image.reference))


@pytest.mark.usefixtures("artifactory")
def test_artifactory_takes_a_first_push_and_a_second_model(image, tmp_path):
    pushed = send(image)
    second = send(small_image(tmp_path, f"{image.reference.name}2"))

    assert tagged(image) == pushed.reference.digest
    assert (second.transfer.mounted, second.transfer.uploaded) == (2, 2)
    assert_reads_back(second, tmp_path)
    found = remote(image.reference)
    assert (found.smoke, found.sbom["bomFormat"], found.signed) == (image.smoke, "CycloneDX", False)


def test_inspect_on_artifactory_tells_missing_from_denied(image, proxy, request):
    send(image, referrers=False)
    request.getfixturevalue("artifactory")

    assert remote(image.reference).referrers == []
    with pytest.raises(InputError, match=r"(?s)has no image.*Its tags include gpu-224-1"):
        remote(replace(image.reference, tag="other"))
    for denied in (reads_manifest, lambda request: "/tags/" in request.path):
        deny(proxy, denied)
        with pytest.raises(StepError, match=r"(?s)Cannot read.*403 UNAUTHORIZED.*docker login"):
            remote(image.reference)


@pytest.mark.usefixtures("artifactory")
def test_a_denied_push_to_artifactory_is_reported(image, proxy):
    deny(proxy, lambda request: request.path != "/v2/")
    with pytest.raises(StepError, match=r"(?s)Cannot push to.*403 UNAUTHORIZED.*docker login"):
        send(image)


@pytest.mark.usefixtures("artifactory")
def test_the_access_check_on_artifactory_tells_missing_from_denied(image, proxy, team, monkeypatch):
    def build(*arguments):
        builds.append(image)
        return image

    builds = []
    monkeypatch.setattr(push, "image_to_ship", build)
    settings = from_keywords({"model": "resnet18", "registry": f"{proxy.host}/{team}"})
    assert (
        push.push_image(settings, image.export).reference == push.push_image(settings, image.export).reference
    )

    deny(proxy, lambda request: request.path != "/v2/")
    with pytest.raises(StepError, match=r"(?s)403 UNAUTHORIZED.*docker login"):
        push.push_image(settings, image.export)
    assert len(builds) == 2


def test_an_index_that_cannot_be_read_is_not_replaced(image, proxy, open_registry, caplog):
    digest = send(image).reference.digest
    index = f"{open_registry.host}/{image.reference.repository}:{digest.replace(':', '-')}"
    before = raw_manifest(index)
    deny(proxy, reads_manifest)
    send(replace(image, smoke=SmokeResult(True, "cuda", "some GPU")))

    assert raw_manifest(index) == before
    assert "403 UNAUTHORIZED" in caplog.text


def test_a_rejected_image_is_not_blamed_on_a_read_only_registry(image, proxy):
    proxy.inject(lambda request: request.writes_manifest, REJECTED)
    with pytest.raises(StepError, match=r"rejects this manifest \(405 .*ImageManifest") as caught:
        send(image)
    assert "read-only" not in str(caught.value)


@pytest.mark.parametrize(
    ("refused", "answer", "lacking", "kept"),
    [
        (b'"subject"', REJECTED, ["sbom.cdx.json", "verification.json"], []),
        (b"sbom.cdx.json", REJECTED, ["sbom.cdx.json"], [verification_report.MEDIA_TYPE]),
        (b"verification.json", refusal(400, "MANIFEST_INVALID"), ["verification.json"], [sbom.MEDIA_TYPE]),
        (b'"bomFormat"', refusal(403, "DENIED"), ["sbom.cdx.json"], [verification_report.MEDIA_TYPE]),
        (b'"manifests"', REJECTED, ["sbom.cdx.json and verification.json"], []),
    ],
    ids=["both", "sbom", "report", "blob", "index"],
)
def test_the_tag_moves_although_a_document_is_refused(refused, answer, lacking, kept, image, proxy, caplog):
    proxy.inject(lambda request: refused in request.body, answer)
    pushed = send(image)

    assert tagged(image) == pushed.reference.digest
    assert [item["artifactType"] for item in remote(image.reference).referrers] == kept
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    for name, warning in zip(lacking, warnings, strict=True):
        assert f"without {name}." in warning
        assert f"({answer.status} " in warning

    proxy.faults.clear()
    assert len(remote(send(image).reference).referrers) == 2


def test_the_tag_waits_for_documents_during_an_outage(image, proxy):
    proxy.inject(lambda request: b'"subject"' in request.body, Answer(503))
    with pytest.raises(StepError, match=r"(?s)answered 503.*REFERRERS=0"):
        send(image, registry_retries=1)
    assert image.reference.tag not in tags_of(image.reference.name)


class SlowLine:
    """GHCR ends an upload after ten minutes. On this line, only one that has it alone is done by then."""

    def __init__(self, proxy, cut_off):
        self.proxy, self.cut_off = proxy, cut_off
        self.first_tries = threading.Barrier(4)
        self.in_flight = []
        self.lock = threading.Lock()

    def cut_off_together(self, request):
        self.first_tries.wait(60)
        return self.cut_off

    def carry(self, request):
        with self.lock:
            self.in_flight.append(shared := threading.Event())
            if len(self.in_flight) > 1:
                for upload in self.in_flight:
                    upload.set()
        too_slow = shared.wait(0.1)
        with self.lock:
            self.in_flight.remove(shared)
        return self.cut_off if too_slow else self.proxy.forward(request)


@pytest.mark.parametrize(
    "cut_off", [DROP, Answer(504), refusal(404, "BLOB_UPLOAD_UNKNOWN")], ids=["drop", "504", "forgotten"]
)
def test_uploads_that_were_cut_off_take_turns(cut_off, image, proxy, tmp_path):
    line = SlowLine(proxy, cut_off)
    proxy.inject(lambda request: request.uploads_layer, line.cut_off_together, times=4)
    proxy.inject(lambda request: request.uploads_layer, line.carry)

    assert_reads_back(send(image, registry_retries=1), tmp_path)
    assert not line.first_tries.broken, "the first tries run in parallel"
    # An upload that is started before its turn would spend its ten minutes waiting.
    steps = [request.method for request in proxy.writes if "/blobs/" in request.path]
    assert steps[10:22] == ["POST", "PATCH", "PUT"] * 4
