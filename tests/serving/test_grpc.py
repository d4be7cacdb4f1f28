"""gRPC has HTTP's limits, memory budget, token, metrics, request ID and drain."""

import signal
import socket
import sys
import threading
from pathlib import Path

import grpc
import numpy as np
import pytest

from tests.preprocessing.pictures import cat, saved
from tests.serving import folders, pressure
from tests.serving.folders import NAME, POISON, SHA256, is_answer_to
from tests.serving.grpc_client import address_of, answers, connected, pictures
from tests.serving.process import PATIENCE, RIGGED, finish, started, until
from torchcrate.serving.server.config import MIB
from torchcrate.serving.server.grpc.protocol import HEALTH, INFERENCE

pytestmark = pytest.mark.slow
CAT, OTHER = saved(cat((60, 40))), saved(cat((40, 90)).rotate(90))
INFER = f"/{INFERENCE}/ModelInfer"
ROW = 4 * 3 * 32 * 32
SERVING, NOT_SERVING, SERVICE_UNKNOWN = 1, 2, 3


def tensors(raw, shape=(1, 3, 32, 32), outputs=(), **changes):
    tensor = {"name": "input", "datatype": "FP32", "shape": shape, **changes}
    return {"model_name": NAME, "inputs": [tensor], "raw_input_contents": raw, "outputs": outputs}


def assert_nothing_is_held(server):
    until(lambda: not server.metric("torchcrate_memory_used_bytes") + server.metric("torchcrate_queue_depth"))


@pytest.fixture(scope="module")
def limited(folder, tmp_path_factory):
    limits = {"max_body_mb": 8, "max_queue": 3, "upload_timeout": 2, "max_pixels": 10_000}
    with started(folder, tmp_path_factory.mktemp("grpc"), RIGGED, grpc_port=0, **limits) as running:
        yield running


@pytest.fixture
def client(limited):
    with connected(limited) as opened:
        yield opened
    assert_nothing_is_held(limited)
    assert not limited.events("request failed")


def test_pictures_are_answered_in_order_with_their_parameters(client):
    response = client.call(pictures(CAT, OTHER, CAT, id="7", parameters={"top_k": {"int64_param": 2}}))
    assert response.id == "7"
    assert [(one.name, list(one.shape)) for one in response.outputs] == [("logits", [3, 10]), ("answer", [3])]
    for picture, answer in zip((CAT, OTHER, CAT), answers(response), strict=True):
        assert is_answer_to(picture, answer) and len(answer["predictions"]) == 2


@pytest.mark.parametrize("name", ["answer", "logits"])
def test_only_what_is_asked_for_comes_back(client, name):
    assert [one.name for one in client.call(pictures(CAT, outputs=[{"name": name}])).outputs] == [name]


@pytest.mark.parametrize(
    ("request_", "failure"),
    [
        (b"\xff\xff", "INVALID_ARGUMENT: The message is not a ModelInferRequest"),
        (pictures(CAT, outputs=[{}] * 10_000), "RESOURCE_EXHAUSTED: The message has over 10000 fields"),
        (tensors([], [1] * 10_000), "RESOURCE_EXHAUSTED: The message has over 10000 fields"),
        (pictures(CAT, model_name="other"), "NOT_FOUND: This server has one model"),
        (pictures(CAT, model_version="2"), "NOT_FOUND"),
        ({"model_name": NAME}, "INVALID_ARGUMENT: The model takes one input"),
        (pictures(CAT, b"text", CAT), "INVALID_ARGUMENT: Picture 2 of 3: "),
        (pictures(saved(cat((200, 200)))), "INVALID_ARGUMENT: "),
        (pictures(*[CAT] * 4), "RESOURCE_EXHAUSTED: A request can hold 3 pictures"),
        (pictures(CAT, raw_input_contents=[CAT]), "INVALID_ARGUMENT: Give the input's data once"),
        (pictures(CAT, parameters={"top_k": {"bool_param": True}}), "INVALID_ARGUMENT: top_k is"),
        (tensors([CAT], [1], name="image", datatype="BYTES"), "INVALID_ARGUMENT: The data of 'image'"),
        (tensors([bytes(ROW - 1)]), "INVALID_ARGUMENT: FP32 of the shape"),
        (tensors([bytes(ROW)], [1, 32, 32, 3]), "INVALID_ARGUMENT: The input's shape"),
        (tensors([bytes(ROW)], datatype="FP16"), "INVALID_ARGUMENT: The model takes one input"),
        (tensors([], contents={"fp32_contents": [0, 1]}), "INVALID_ARGUMENT: The shape"),
        (tensors([b"\xff" * ROW]), "INVALID_ARGUMENT: The input holds NaN"),
        (tensors([bytes(ROW)], outputs=[{"name": "answer"}]), "INVALID_ARGUMENT: The output 'answer' needs"),
        (tensors([], parameters={"shared_memory_region": {}}), "INVALID_ARGUMENT: Shared memory"),
        (tensors([np.full(ROW // 4, POISON, "<f4").tobytes()]), "INTERNAL: "),
    ],
    ids=lambda value: value[:50] if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_cause(limited, request_, failure):
    with connected(limited) as client:
        assert client.failure(request_).startswith(failure)
    assert_nothing_is_held(limited)


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_messages_may_be_as_large_as_a_body_and_no_larger(limited, compression):
    def rows(count):
        return tensors([bytes(count * ROW)], [count, 3, 32, 32])

    most = 8 * MIB // ROW  # twice gRPC's own default
    with connected(limited) as client:
        assert list(client.call(rows(most), compression=compression).outputs[0].shape) == [most, 10]
        assert client.failure(rows(most + 1), compression=compression).startswith("RESOURCE_EXHAUSTED")
    assert_nothing_is_held(limited)


def test_the_queue_is_shared_with_http_and_a_client_that_leaves_frees_its_place(limited, client):
    left = limited.metric("torchcrate_requests_total", route=INFER, status="499")
    with limited.busy(CAT) as first:
        waiting = client.stub().future(pictures(CAT, OTHER))
        limited.wait_until_queued(3)
        assert client.failure(pictures(CAT)).startswith("RESOURCE_EXHAUSTED: The queue is full")
        assert limited.http.post("/predict", content=CAT).status_code == 429
        waiting.cancel()
        limited.wait_until_queued(1)
    assert finish(first)[0] == 200
    assert limited.metric("torchcrate_requests_total", route=INFER, status="499") == left + 1


def test_a_message_counts_while_it_is_awaited_and_may_not_stall(limited, client):
    released = threading.Event()
    try:
        stalled = client.stub(kind="stream_unary").future(iter(released.wait, True))
        until(lambda: limited.metric("torchcrate_memory_used_bytes", share="buffer") == 8 * MIB)
        assert is_answer_to(CAT, answers(client.call(pictures(CAT)))[0])
        assert stalled.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    finally:
        released.set()


def test_calls_that_wait_for_their_turn_count_too(limited, client):
    released = threading.Event()
    try:
        stalled = [client.stub(kind="stream_unary").future(iter(released.wait, True)) for _ in range(12)]
        # Eight are read at a time, and each of the others may have sent a quarter of a MiB.
        until(lambda: limited.metric("torchcrate_memory_used_bytes", share="buffer") == (8 * 8 + 1) * MIB)
        assert all(call.code() != grpc.StatusCode.OK for call in stalled)
    finally:
        released.set()


def test_a_request_id_is_taken_or_made_and_logged(limited, client):
    _, call = client.stub().with_call(pictures(CAT), metadata=[("x-request-id", "order 17")])
    assert dict(call.trailing_metadata()) == {
        "x-request-id": "order 17",
        "x-torchcrate-weights": f"sha256:{SHA256}",
    }
    made = dict(client.stub().future(pictures(b"text")).trailing_metadata())["x-request-id"]
    logged = {event["request_id"]: (event["path"], event["status"]) for event in limited.events("request")}
    assert logged["order 17"] == (INFER, 200) and logged[made] == (INFER, 400)


def test_large_answers_stay_within_the_budget(tmp_path):
    folder = pressure.segmenter(tmp_path / "model", 64, 128, 2)  # 4 MiB per picture
    limits = {"buffer_mb": 24, "max_body_mb": 1}
    with started(folder, tmp_path, grpc_port=0, **limits) as server, connected(server) as client:
        assert len(client.call(pictures(CAT, CAT)).raw_output_contents[0]) == 8 * MIB
        assert "TORCHCRATE_BUFFER_MB" in client.failure(pictures(*[CAT] * 8))
        assert len(answers(client.call(pictures(*[CAT] * 8, outputs=[{"name": "answer"}])))) == 8
        assert_nothing_is_held(server)
        with grpc.insecure_channel(address_of(server), [("grpc.http2.bdp_probe", 0)]) as channel:
            unread = type(client)(channel).stub(kind="stream_stream")(iter([pictures(CAT, CAT)]))
            until(lambda: 8 * MIB < server.metric("torchcrate_memory_used_bytes", share="buffer") < 9 * MIB)
            unread.cancel()
            assert_nothing_is_held(server)
        assert server.metric("torchcrate_requests_total", status="499") == 1
        assert "Traceback" not in server.output()


def test_the_token_guards_all_but_health(folder, tmp_path):
    with started(folder, tmp_path, grpc_port=0, token="secret") as server, connected(server) as client:
        named = {"name": NAME}
        guarded = {
            "ModelInfer": pictures(CAT),
            "ModelMetadata": named,
            "ModelConfig": named,
            "ServerMetadata": {},
        }
        for name, fields in guarded.items():
            for metadata in ([], [("authorization", "Bearer wrong")]):
                assert client.failure(fields, name, metadata=metadata).startswith("UNAUTHENTICATED")
            client.call(fields, name, metadata=[("authorization", "Bearer secret")])
        reply, call = client.stub("ModelReady").with_call(named)
        assert reply.ready and "x-torchcrate-weights" not in dict(call.trailing_metadata())
        assert client.call({}, "Check", HEALTH).status == SERVING
        assert client.failure({"service": "other"}, "Check", HEALTH).startswith("NOT_FOUND")
        assert (
            next(client.stub("Watch", HEALTH, "unary_stream")({"service": "other"})).status == SERVICE_UNKNOWN
        )


def test_from_start_to_drain(folder, tmp_path):
    (tmp_path / "hold-load").touch()
    with started(folder, tmp_path, RIGGED, wait=False, grpc_port=0) as server, connected(server) as client:
        watch = client.stub("Watch", HEALTH, "unary_stream")({"service": INFERENCE}, timeout=PATIENCE)
        assert next(watch).status == NOT_SERVING
        assert client.call({}, "ServerLive").live and not client.call({}, "ServerReady").ready
        assert client.failure(pictures(CAT)) == "UNAVAILABLE: The server is not ready: starting."
        (tmp_path / "hold-load").unlink()
        assert next(watch).status == SERVING
        with server.busy(CAT) as first:
            queued = client.stub().future(pictures(OTHER))
            server.wait_until_queued(2)
            server.process.send_signal(signal.SIGTERM)
            assert [reply.status for reply in watch] == [NOT_SERVING]
            until(lambda: server.http.post("/predict", content=b"text").status_code == 503)
            assert client.failure(pictures(CAT)) == "UNAVAILABLE: The server is not ready: stopping."
        assert finish(first)[0] == 200 and is_answer_to(OTHER, answers(queued.result())[0])
        assert server.process.wait(PATIENCE) == 0
        assert all(line.startswith("{") for line in server.output().splitlines())


def test_a_port_in_use_stops_the_start(folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        with started(folder, tmp_path, wait=False, grpc_port=port) as server:
            assert f"gRPC on 127.0.0.1 port {port}" in server.wait_for("failed")["reason"]
            assert server.process.wait(PATIENCE) == 1


def test_missing_packages_are_named_at_the_start(folder, tmp_path):
    without = "import sys; sys.modules['grpc'] = None; from torchcrate.serving.main import main; main()"
    with started(folder, tmp_path, [sys.executable, "-c", without], wait=False, grpc_port=0) as server:
        assert "torchcrate lock --refresh" in server.wait_for("failed")["reason"]


def test_grpc_is_not_loaded_unless_its_port_is_set(server, limited):
    loaded = ["cygrpc" in Path(f"/proc/{one.process.pid}/maps").read_text() for one in (server, limited)]
    assert loaded == [False, True]


def test_a_model_may_call_its_own_tensors_image_and_answer(tmp_path):
    graph = "same (float[N, 3, 32, 32] image) => (float[N, 3, 32, 32] answer) { answer = Identity(image) }"
    own = folders.TensorSpec("image", "float32", (-1, 3, 32, 32))
    folder = folders._write(
        tmp_path / "model", graph, {}, lambda x: {"answer": x}, task="raw", input=own, labels=None
    )
    with started(folder, tmp_path, grpc_port=0) as server, connected(server) as client:
        assert client.call(tensors([bytes(ROW)], name="image")).raw_output_contents == [bytes(ROW)]
        outputs = client.call(pictures(CAT)).outputs
        assert [(one.name, one.datatype) for one in outputs] == [("answer", "FP32"), ("answer_", "BYTES")]
