"""The SBOM, the verification report, signatures, and reading them back with `inspect`."""

import json
import os
import shutil
import subprocess
from dataclasses import replace

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from tests.registry.images import raw_manifest, send, skopeo, small_image, tags_of
from tests.registry.proxy import Answer, Server, refusal
from tests.registry.servers import PASSWORD, USER, write_login
from torchcrate.builder.cli import inspection_table
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.image import metadata
from torchcrate.builder.image.types import SmokeResult
from torchcrate.builder.reference import Reference
from torchcrate.builder.registry import client, inspection, oci, sbom, verification_report
from torchcrate.builder.registry.signing import Signer
from torchcrate.builder.settings.push import PushSettings

pytestmark = pytest.mark.usefixtures("home")


def fallback_index(pushed, *options):
    name = f"{pushed.reference.name}:{pushed.reference.digest.replace(':', '-')}"
    return json.loads(raw_manifest(name, *options))["manifests"]


def remote(reference, **settings):
    return inspection.inspect(reference, PushSettings(**settings), remote=True)


def test_both_documents_are_listed_under_the_fallback_tag(image, tmp_path):
    pushed = send(image)
    documents = {}
    for entry in fallback_index(pushed):
        name = f"{image.reference.name}@{entry['digest']}"
        skopeo("copy", "--src-tls-verify=false", f"docker://{name}", f"dir:{tmp_path}/document")
        manifest = json.loads((tmp_path / "document/manifest.json").read_bytes())
        assert manifest["subject"]["digest"] == pushed.reference.digest
        assert manifest["artifactType"] == entry["artifactType"]
        documents[entry["artifactType"]] = (
            tmp_path / "document" / manifest["layers"][0]["digest"][7:]
        ).read_text()

    assert documents.keys() == {sbom.MEDIA_TYPE, verification_report.MEDIA_TYPE}
    assert json.loads(documents[verification_report.MEDIA_TYPE])["smoke"]["passed"] is True
    assert not any(str(tmp_path) in text for text in documents.values())


@pytest.mark.parametrize(
    ("licence", "stated"),
    [
        ("apache-2.0", {"license": {"id": "Apache-2.0"}}),
        ("mit or cc0-1.0", {"expression": "MIT OR CC0-1.0"}),
        ("research only", {"license": {"name": "research only"}}),
        (None, {"license": {"name": "unknown"}}),
    ],
)
def test_the_sbom_is_valid_cyclonedx(licence, stated, tmp_path):
    document = sbom.of(small_image(tmp_path, "example.test/net", licence=licence), oci.digest_of(b""))
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(json.dumps(document)) is None

    [model] = [item for item in document["components"] if item["type"] == "machine-learning-model"]
    assert model["licenses"] == [stated]
    assert model["hashes"][0]["content"] == oci.digest_of(b"first")[7:]
    assert {"name": "torchcrate:weights-source", "value": "hf:team/first"} in model["properties"]
    assert {item["purl"] for item in document["components"] if "purl" in item} == {
        "pkg:pypi/typing-extensions@4.1%2Blocal",
        "pkg:deb/debian/libstdc%2B%2B6@1%3A12.2.0-14%2Bdeb12u1?arch=amd64&distro=debian-12",
    }


def test_only_a_new_kind_of_check_adds_a_report(image):
    pushed = send(image)
    send(replace(image, smoke=replace(image.smoke, error=9e-7, device_name="another processor")))
    assert len(fallback_index(pushed)) == 2

    for _ in range(2):
        send(replace(image, smoke=SmokeResult(True, "cuda", "some GPU")))
        send(image)
    assert len(fallback_index(pushed)) == 3
    assert remote(pushed.reference).smoke.device == "cuda"


def test_a_registry_with_the_referrers_api_gets_no_fallback_tag(image, proxy):
    """docker-registry 2 lacks the API, so the proxy adds it."""

    def record(request):
        answer, manifest = proxy.forward(request), oci.Manifest(oci.OCI_MANIFEST, request.body)
        listed.append(
            manifest.descriptor | {key: manifest.document[key] for key in ("artifactType", "annotations")}
        )
        return replace(
            answer, headers={**answer.headers, "OCI-Subject": manifest.document["subject"]["digest"]}
        )

    listed = []
    proxy.inject(lambda request: request.writes_manifest and b'"subject"' in request.body, record)
    proxy.inject(
        lambda request: "/referrers/" in request.path,
        lambda _: Answer(200, oci.encode({"manifests": listed})),
    )
    send(image)
    pushed = send(image)

    assert len(listed) == 2
    assert tags_of(image.reference.name) == set(pushed.tags)
    assert remote(pushed.reference).smoke == image.smoke


def test_documents_can_be_left_out_and_added_later(image):
    pushed = send(image, referrers=False)
    assert "no record in the registry" in dict(inspection_table.rows(remote(pushed.reference)))["Smoke test"]
    assert len(fallback_index(send(image))) == 2


def test_inspect_reads_no_layer(image, proxy):
    accuracy = {"accuracy": 0.75, "correct": 3, "total": 4, "minimum": 0.7, "classes": []}
    gated = replace(image.export, report={**image.export.report, "accuracy": accuracy})
    pushed = send(replace(image, export=gated))
    layers = [layer["digest"] for layer in json.loads(raw_manifest(pushed.reference))["layers"]]
    proxy.requests.clear()

    found = remote(image.reference)
    rows = dict(inspection_table.rows(found))
    assert not any(digest in request.path for request in proxy.requests for digest in layers)
    assert (rows["Digest"], rows["ID"]) == (pushed.reference.digest, image.id)
    assert (rows["Minimum driver"], rows["GPU generations"]) == ("580", "Turing to Blackwell")
    assert rows["Smoke test"] == "passed on cpu, error 3e-07 (limit 0.0001)"
    assert "hf:team/first" in rows["Weights"]
    assert rows["Accuracy"] == "75.0% (3 of 4), at least 70.0% required"
    assert rows["Signature"] == "none"
    details = inspection_table.details(found)
    assert (details["artifact"], details["method"], details["minimum_driver"]) == (
        "net_gpu_224_1.pt",
        "script",
        "580",
    )
    assert inspection.find_digest(image.reference, PushSettings()) == pushed.reference.digest


def test_the_report_of_an_int8_image_holds_its_gate_and_no_timing(image):
    gate = {"runtime": "OpenVINO", "agreement": 0.98, "minimum": 0.95, "agreeing": 49, "held_out": 50}
    gate |= {"layers": 21, "left_in_fp32": ["conv1"]}
    report = image.export.report | {"int8": gate | {"images_per_second": {"fp32": 10, "int8": 20}}}
    send(replace(image, export=replace(image.export, report=report)))
    rows = dict(inspection_table.rows(found := remote(image.reference)))
    assert found.verification["int8"] == gate
    assert rows["Export check"].startswith("the fp32 file: ") and "49 of 50" in rows["int8"]


def test_labels_come_through_an_index_and_without_an_engine(image, tmp_path, monkeypatch):
    pushed = send(image)
    with client.connect(image.reference, PushSettings(), writing=True) as repository:
        entry = repository.manifest(pushed.reference.digest).descriptor
        entry["platform"] = {"os": "linux", "architecture": "amd64"}
        repository.put_manifest(oci.Manifest.of(oci.DOCKER_LIST, manifests=[entry]), "list")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine.sock")

    assert inspection.find_labels(replace(image.reference, tag="list"), PushSettings()) == image.labels


def test_inspect_names_what_is_wrong(image, proxy):
    pushed = send(image)
    with pytest.raises(InputError, match=r"(?s)has no image.*Its tags include gpu-224-1"):
        remote(replace(image.reference, tag=None))
    with pytest.raises(InputError, match="has no registry"):
        remote(Reference.parse("net:gpu-224-1"))
    found = remote(pushed.reference)
    with pytest.raises(InputError, match="not built by torchcrate"):
        inspection_table.rows(replace(found, labels={}))
    hostile = replace(found, labels={**found.labels, metadata.DRIVER_LABEL: "5\x1b[2J\n80"})
    assert dict(inspection_table.rows(hostile))["Minimum driver"] == "5 [2J 80"

    proxy.inject(lambda request: "/manifests/sha256:" in request.path, Answer(200, b'{"mediaType": "x"}'))
    with pytest.raises(StepError, match="does not match its digest"):
        remote(pushed.reference)


@pytest.fixture
def outside(monkeypatch, home):
    """Whatever cosign would send beyond loopback arrives here instead, and is refused."""
    with Server().running() as server:
        for name in ("HTTPS_PROXY", "HTTP_PROXY"):
            monkeypatch.setenv(name, f"http://{server.host}")
        yield server


@pytest.fixture
def key(tmp_path, monkeypatch, outside):
    if not shutil.which("cosign") and not os.environ.get("CI"):
        pytest.skip("cosign is not installed, and Debian 12 and Ubuntu 24.04 have no package of it")
    monkeypatch.setenv("COSIGN_PASSWORD", "key password")
    subprocess.run(["cosign", "generate-key-pair"], cwd=tmp_path, check=True, capture_output=True)
    return tmp_path / "cosign.key"


@pytest.mark.slow
def test_an_image_is_signed_once_with_podmans_login(secured_registry, team, key, home, outside, tmp_path):
    write_login(login := tmp_path / "login/config.json", secured_registry.host)
    write_login(home / "run/containers/auth.json", secured_registry.host)
    write_login(home / ".docker/config.json", "example.test")
    image = small_image(tmp_path, f"{secured_registry.host}/{team}/net")
    for _ in range(2):
        pushed = send(image, cosign_key=str(key), registry_ca=secured_registry.ca)

    verify = ["cosign", "verify", f"--key={key.with_suffix('.pub')}", "--insecure-ignore-tlog"]
    verified = subprocess.run(
        [*verify, f"--registry-cacert={secured_registry.ca}", str(image.reference)],
        env={**os.environ, "DOCKER_CONFIG": str(login.parent)},
        capture_output=True,
        text=True,
    )
    assert verified.returncode == 0, verified.stderr
    assert len(json.loads(verified.stdout)) == 1
    assert len(fallback_index(pushed, f"--creds={USER}:{PASSWORD}")) == 3
    found = remote(pushed.reference, registry_ca=secured_registry.ca)
    assert found.signed
    assert found.smoke == image.smoke
    assert outside.requests == []


@pytest.mark.slow
def test_the_tag_waits_for_the_signature(image, proxy, key):
    proxy.inject(
        lambda request: request.method == "POST" and "cosign" in request.headers["User-Agent"],
        refusal(403, "DENIED"),
    )
    with pytest.raises(StepError, match="could not sign"):
        send(image, cosign_key=str(key))
    assert image.reference.tag not in tags_of(image.reference.name)

    proxy.faults.clear()
    assert remote(send(image, cosign_key=key.read_text()).reference).signed


@pytest.mark.slow
def test_a_key_that_cannot_be_used_is_bad_input(key, monkeypatch):
    for path, words in (
        (key.with_suffix(".none"), "no such file"),
        (key.with_suffix(".pub"), "cannot use the key"),
    ):
        with pytest.raises(InputError, match=words):
            Signer.of(str(path))
    monkeypatch.setenv("COSIGN_PASSWORD", "wrong")
    with pytest.raises(InputError, match="COSIGN_PASSWORD"):
        Signer.of(str(key))
    monkeypatch.setenv("PATH", str(key.parent))
    with pytest.raises(InputError, match="not on PATH"):
        Signer.of(str(key))
