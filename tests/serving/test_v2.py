import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.preprocessing.pictures import plain
from tests.serving.folders import LABELS, NAME, POISON, is_answer_to, logits_of, segmenter
from tests.serving.process import finish, started

INFER = f"/v2/models/{NAME}/infer"


def batch_of(rows):
    return np.random.default_rng(rows).normal(size=(rows, 3, 32, 32)).astype(np.float32)


def inputs(batch, name="input", **options):
    tensor = triton.InferInput(name, list(batch.shape), "FP32")
    tensor.set_data_from_numpy(batch, **options)
    return [tensor]


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as connected:
        yield connected


def test_health_and_metadata(client, server):
    assert client.is_server_live() and client.is_server_ready()
    assert (
        client.is_model_ready(NAME)
        and client.is_model_ready(NAME, "1")
        and not client.is_model_ready("other")
    )
    assert {"live": True, "ready": True}.items() <= server.http.get("/v2/health/ready").json().items()
    assert {"binary_tensor_data", "classification"} <= set(client.get_server_metadata()["extensions"])
    assert client.get_model_metadata(NAME) == {
        "picture_input": {"name": "image", "datatype": "BYTES", "shape": [-1]},
        "answer_output": {"name": "answer", "datatype": "BYTES", "shape": [-1]},
        "name": NAME,
        "versions": ["1"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "input", "datatype": "FP32", "shape": [-1, 3, 32, 32]}],
        "outputs": [{"name": "logits", "datatype": "FP32", "shape": [-1, 10]}],
    }
    config = client.get_model_config(NAME)
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (4, [3, 32, 32])


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritonclients_defaults(client, compression):
    batch = batch_of(2)
    options = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
    result = client.infer(NAME, inputs(batch), request_id="é1", **options)
    np.testing.assert_allclose(result.as_numpy("logits"), logits_of(batch), atol=1e-5)
    assert result.get_response()["id"] == "é1"
    assert result.get_output("logits")["parameters"] == {"binary_data_size": 80}


def test_json_tensors(client):
    batch = batch_of(1)
    outputs = [triton.InferRequestedOutput("logits", binary_data=False)]
    result = client.infer(NAME, inputs(batch, binary_data=False), "1", outputs)
    np.testing.assert_allclose(result.get_output("logits")["data"], logits_of(batch)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("accepted", "coding"), [("br, gzip", "gzip"), ("gzip;q=0", None), ("identity", None)]
)
def test_nested_json_and_compressed_answers(server, accepted, coding):
    batch = batch_of(2)
    tensor = {"name": "input", "datatype": "FP32", "shape": batch.shape, "data": batch.tolist()}
    response = server.http.post(INFER, json={"inputs": [tensor]}, headers={"Accept-Encoding": accepted})
    assert response.headers.get("Content-Encoding") == coding
    np.testing.assert_allclose(response.json()["outputs"][0]["data"], logits_of(batch).ravel(), atol=1e-5)


def test_one_raw_input_without_json(server):
    batch = batch_of(1)
    response = server.http.post(
        INFER, content=batch.tobytes(), headers={"Inference-Header-Content-Length": "0"}
    )
    tail = response.content[int(response.headers["Inference-Header-Content-Length"]) :]
    np.testing.assert_allclose(np.frombuffer(tail, "<f4"), logits_of(batch)[0], atol=1e-5)


@pytest.mark.parametrize("binary", [True, False])
def test_classification(client, binary):
    batch = batch_of(2)
    outputs = [triton.InferRequestedOutput("logits", binary_data=binary, class_count=99)]
    named = client.infer(NAME, inputs(batch), outputs=outputs).as_numpy("logits")
    assert named.shape == (2, 10)
    for texts, logits in zip(named, logits_of(batch), strict=True):
        for text, best in zip(texts, np.argsort(-logits), strict=True):
            value, index, label = (text.decode() if binary else text).split(":")
            assert (float(value), int(index), label) == (
                pytest.approx(logits[best], abs=1e-5),
                best,
                LABELS[best],
            )


def test_a_larger_request_is_split(client, server):
    batch, runs = batch_of(11), server.metric("torchcrate_batch_size_count")
    np.testing.assert_allclose(
        client.infer(NAME, inputs(batch)).as_numpy("logits"), logits_of(batch), atol=1e-5
    )
    assert server.metric("torchcrate_batch_size_count") - runs == len([4, 4, 2, 1])


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        (inputs(batch_of(1), "other"), "named 'input'"),
        (inputs(batch_of(1)[:, :, :8]), r"takes \[-1, 3, 32, 32\]"),
        (inputs(batch_of(1) * np.nan), "NaN"),
    ],
)
def test_the_client_sees_why_it_was_refused(client, tensors, reason):
    with pytest.raises(InferenceServerException, match=reason) as refusal:
        client.infer(NAME, tensors)
    assert refusal.value.status() == "400"


def test_a_model_error_fails_its_request_and_no_other_of_its_batch(server):
    poison = np.full((1, 3, 32, 32), POISON, np.float32).tobytes()
    pictures = [plain("red"), plain("green"), plain("blue"), plain("white")]
    with server.busy(pictures[0]) as first:
        bad = server.begin(poison, INFER, {"Inference-Header-Content-Length": "0"})
        good = [first, *map(server.begin, pictures[1:])]
        server.wait_until_queued(5)
    status, answer = finish(bad)
    assert status == 500 and "out of data bounds" in answer["error"]
    assert all(is_answer_to(picture, finish(sent)[1]) for picture, sent in zip(pictures, good, strict=True))
    assert server.http.get("/health/live").status_code == 200


def test_outputs_are_bounded_and_their_memory_comes_back(tmp_path):
    def post(rows):
        raw = {"Inference-Header-Content-Length": "0"}
        return server.http.post(INFER, content=batch_of(rows).tobytes(), headers=raw)

    # A row's output has 12 kB.
    with started(segmenter(tmp_path / "model"), tmp_path, decode_memory_mb=1, buffer_mb=1) as server:
        refused = post(30)
        assert refused.status_code == 413 and "Send fewer rows" in refused.json()["error"]
        assert server.metric("torchcrate_batch_size_sum") < 30
        assert [post(20).status_code for _ in range(6)] == [200] * 6


def test_every_output_of_a_detector(detector):
    with triton.InferenceServerClient(f"127.0.0.1:{detector.port}") as client:
        result = client.infer(NAME, inputs(batch_of(2)))
    assert result.as_numpy("labels").tolist() == [[1, 2], [1, 2]]
    assert result.as_numpy("masks").shape == (2, 2, 1, 32, 32)
