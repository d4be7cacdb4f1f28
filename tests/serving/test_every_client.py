"""Every client gets the same answer for the same picture. Triton's and KServe's own are among them."""

import base64
import subprocess

import numpy as np
import pytest

from tests.preprocessing.pictures import cat, saved
from tests.serving.folders import LABELS, NAME, RECIPE, is_answer_to, logits_of
from tests.serving.grpc_client import address_of, clients_python, outside_client
from tests.serving.process import started
from tests.support import REPOSITORY
from torchcrate.preprocessing.pipeline import prepare

pytestmark = pytest.mark.slow
PICTURE = saved(cat((90, 70)))
LOGITS = logits_of(prepare(PICTURE, RECIPE).array)


@pytest.fixture(scope="module")
def both(folder, tmp_path_factory):
    with started(folder, tmp_path_factory.mktemp("both"), grpc_port=0) as running:
        yield running


@pytest.fixture(scope="module")
def told(both):
    (file := both.work / "picture").write_bytes(PICTURE)
    where = (f"127.0.0.1:{both.port}", address_of(both), NAME, file)
    return {library: outside_client(library, *where) for library in ("triton", "kserve")}


def test_every_client_gets_the_same_answer_for_the_same_picture(both, told):
    text, post = base64.b64encode(PICTURE).decode(), both.http.post
    raw = post("/predict", content=PICTURE).json()
    assert is_answer_to(PICTURE, raw) and len(raw["predictions"]) == 5
    answers = {
        "form": post("/predict", files={"file": PICTURE}).json(),
        **{path: post(path, json={"image": text}).json() for path in ("/predict", "/invocations")},
        **{f"{library} {way}": one for library in told for way, one in told[library]["answers"].items()},
    }
    assert len(answers) == 10
    assert answers == dict.fromkeys(answers, raw)


@pytest.mark.parametrize("way", ["grpc", "http"])
def test_a_picture_gets_the_models_outputs_too(told, way):
    np.testing.assert_allclose(told["triton"]["logits"][way], LOGITS, atol=1e-5)
    named = [text.split(":", 2)[1:] for text in told["triton"]["classes"][way]]
    assert named == [[str(index), LABELS[index]] for index in np.argsort(-LOGITS[0])[:2]]


@pytest.mark.parametrize(
    ("library", "way"), [("triton", "grpc"), ("triton", "http"), ("kserve", "grpc typed")]
)
def test_tensors_raw_and_typed(told, library, way):
    batch = np.random.default_rng(0).random((5, 3, 32, 32), np.float32)
    np.testing.assert_allclose(told[library]["tensor"][way], logits_of(batch), atol=1e-4)


def test_grpc_describes_the_model_as_http_does(told):
    def plain(value):
        """Protobuf's JSON writes a 64-bit number as text."""
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return list(map(plain, value)) if isinstance(value, list) else str(value)

    metadata, config = plain(told["triton"]["metadata"]), plain(told["triton"]["config"])
    assert metadata["grpc"]["inputs"] == [
        {"name": "input", "datatype": "FP32", "shape": ["-1", "3", "32", "32"]}
    ]
    assert metadata["http"] == metadata["grpc"] | {
        "picture_input": {"name": "image", "datatype": "BYTES", "shape": ["-1"]},
        "answer_output": {"name": "answer", "datatype": "BYTES", "shape": ["-1"]},
    }
    assert config["grpc"] == {"config": config["http"]}


def test_grpcs_own_health_client(told):
    assert told["triton"]["health"] == ["SERVING", "SERVING"]


def test_the_descriptors_are_those_of_the_proto_files(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIENTS_PYTHON", str(clients_python()))
    subprocess.run(["scripts/setup/protocol.sh", tmp_path / "made"], cwd=REPOSITORY, check=True)
    assert (tmp_path / "made").read_bytes() == (
        REPOSITORY / "serving/server/grpc/protocol.binpb"
    ).read_bytes()
