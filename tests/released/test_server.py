"""The server's routes, answers, metrics, logs and variables."""

import io
import json
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.released.support import (
    FOLDERS,
    PICTURE,
    TASKS,
    as_released,
    assert_holds,
    decoded,
    each,
    recorded,
    run,
    run_json,
    shape,
    started,
)
from tests.released.values import SERVER_VARIABLES

pytestmark = pytest.mark.slow
BODY = PICTURE.read_bytes()
MODELS = ("/v2/models/pets", "/v2/models/pets/versions/1")
PROBES = ["/health/live", "/health/ready", "/ping", "/v2/health/live", "/v2/health/ready"]
PROBES += [f"{model}/ready" for model in MODELS]


@contextmanager
def serving(task, log, variables):
    with (
        started("serve", FOLDERS / f"{task}-onnx", log=log, env=variables) as told,
        httpx.Client(base_url=told["url"], timeout=120, trust_env=False) as client,
    ):
        as_released("serve", shape(told))
        client.headers["Authorization"] = "Bearer secret"
        yield client


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def client(log):
    """A classifier, with every variable set."""
    with serving("classification", log, SERVER_VARIABLES) as client:
        yield client


def ok(response):
    assert response.status_code == 200, f"{response.request}: {response.text}"
    return response.json()


def tensor(info):
    size = [1, *info["shape"][1:]]
    values = np.linspace(-1, 1, np.prod(size), dtype=np.float32)
    return {"name": info["name"], "datatype": "FP32", "shape": size}, values


@pytest.mark.parametrize("task", TASKS)
def test_each_tasks_answers(task, tmp_path):
    with serving(task, tmp_path / "log", {"PORT": 0}) as client:
        assert client.base_url.host == "127.0.0.1"
        assert_holds(decoded(ok(client.post("/predict", content=BODY))), recorded(f"answer-{task}"))
        metadata = ok(client.get(f"/v2/models/{task}"))
        header, values = tensor(metadata["inputs"][0])
        request = {"id": "7", "inputs": [{**header, "data": values.tolist()}]}
        inferred = ok(client.post(f"/v2/models/{task}/infer", json=request))
        for output in inferred["outputs"]:
            output["data"] = output["data"][:8]
        found = {
            "metadata": metadata,
            "config": ok(client.get(f"/v2/models/{task}/config")),
            "infer": inferred,
            "torchserve": decoded(ok(client.post(f"/predictions/{task}", content=BODY))),
        }
        if task == "detection":
            assert ok(client.post("/predict?min_score=1", content=BODY))["detections"] == []
            # This route lists only scores from 0.5, which a grey picture gets.
            found["torchserve"] = ok(client.post("/predictions/detection", content=png(16, 16)))
            assert found["torchserve"]
        if task == "raw":  # the default limits
            assert len(ok(client.post("/predict", files=[("f", BODY)] * 128))["results"]) == 128
            ok(client.post("/predict", content=png(100, 1)))
            assert client.post("/predict", content=png(101, 1)).status_code == 422
    as_released(f"server-{task}", found)


def test_probes_need_no_token(client):
    anonymous = {"Authorization": ""}
    as_released("probes", {path: ok(client.get(path, headers=anonymous)) for path in PROBES})
    assert ok(client.post("/ping", headers=anonymous))["status"] == "Healthy"
    for path in ("/metrics", "/v2", "/openapi.json", "/", MODELS[0]):
        assert client.get(path, headers=anonymous).status_code == 401


def test_the_routes_that_take_pictures(client):
    answer = recorded("answer-classification")
    for method, path in [("POST", "/predict"), ("PUT", "/predict"), ("POST", "/invocations")]:
        assert_holds(ok(client.request(method, path, content=BODY)), answer)
    scores = {item["label"]: item["score"] for item in answer["predictions"]}
    for method in ("POST", "PUT"):
        for path in ("pets", "pets/1", "pets/1.0", "PETS", "classification"):
            assert_holds(ok(client.request(method, f"/predictions/{path}", content=BODY)), scores)
    response = client.post("/predict?top_k=1", files={"any": BODY})
    assert_holds(ok(response), {"predictions": answer["predictions"][:1]})
    info = json.loads((FOLDERS / "classification-onnx" / "model.json").read_bytes())
    assert response.headers["X-Torchcrate-Weights"] == f"sha256:{info['weights']['sha256']}"


def test_a_form_of_several_pictures(client):
    files = [("f", ("good.png", BODY)), ("f", ("bad.png", b"no picture"))]
    good, bad = ok(client.post("/predict", files=files))["results"]
    assert_holds(good, {"name": "good.png", **recorded("answer-classification")})
    assert_holds(bad, {"name": "bad.png", "status": 400, "error": None})


@pytest.mark.parametrize("model", MODELS)
def test_binary_tensors(client, model):
    assert ok(client.get(f"{model}/config"))["name"] == "pets"
    header, values = tensor(ok(client.get(model))["inputs"][0])
    request = {
        "inputs": [{**header, "parameters": {"binary_data_size": values.nbytes}}],
        "parameters": {"binary_data_output": True},
    }
    head = json.dumps(request).encode()
    length = "Inference-Header-Content-Length"
    response = client.post(f"{model}/infer", content=head + values.data, headers={length: str(len(head))})
    assert response.status_code == 200, response.text
    split = int(response.headers[length])
    as_released("binary-tensors", json.loads(response.content[:split]))
    logits = recorded("server-classification")["infer"]["outputs"][0]["data"]
    assert_holds(np.frombuffer(response.content[split:], "<f4").tolist(), logits)


def test_the_documents(client):
    about = ok(client.get("/v2"))
    as_released("v2", {**shape(about), "name": about["name"], "extensions": each(about["extensions"])})
    paths = ok(client.get("/openapi.json"))["paths"]
    assert "post" in paths["/predict"]
    assert client.get("/").headers["Content-Type"].startswith("text/html")


def png(width, height):
    Image.new("RGB", (width, height), "grey").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("status", "path", "options"),
    [
        (400, "/predict", {"content": b"no picture"}),
        (400, "/v2/models/pets/infer", {"json": {}}),
        (401, "/predict", {"content": BODY, "headers": {"Authorization": "Bearer wrong"}}),
        (404, "/nowhere", {}),
        (404, "/predictions/other", {"content": BODY}),
        (405, "/metrics", {}),
        (413, "/predict", {"content": bytes(2**20 + 1)}),
        (413, "/predict", {"files": [("f", BODY)] * 5}),
        (415, "/predict", {"content": BODY, "headers": {"Content-Encoding": "compress"}}),
        (422, "/predict?top_k=0", {"content": BODY}),
        (422, "/predict", {"content": png(101, 100)}),
        (422, "/predict", {"content": png(60, 10)}),
    ],
)
def test_errors(client, status, path, options):
    response = client.post(path, **options)
    assert response.status_code == status, response.text
    assert isinstance(response.json()["error"], str)


def test_metrics_and_logs(client, log):
    ok(client.post("/predict", content=BODY))
    families = list(text_string_to_metric_families(client.get("/metrics").text))
    samples = [(family.type, sample) for family in families for sample in family.samples]
    found = {
        sample.name: {"type": kind, "labels": each(sample.labels)}
        for kind, sample in samples
        if not sample.name.endswith("_created")
    }
    as_released("metrics", found)
    counted = [sample.labels for _, sample in samples if sample.name == "torchcrate_requests_total"]
    assert ("/predict", "200") in [(labels["route"], labels["status"]) for labels in counted]
    entries = [json.loads(line) for line in log.read_text().splitlines() if line.startswith("{")]
    assert all({"time", "level", "event"} <= entry.keys() for entry in entries)
    assert {"listening", "ready", "request"} <= {entry["event"] for entry in entries}


def test_every_variable_is_read():
    any_text = {"TORCHCRATE_HOST", "TORCHCRATE_SERVED_NAME", "TORCHCRATE_SPEED_UPS"}
    wrong = {name: "wröng" for name in SERVER_VARIABLES if name not in any_text}
    said = run("serve", FOLDERS / "raw-onnx", env=wrong, status=2).stderr
    assert [name for name in wrong if name.removeprefix("TORCHCRATE_") not in said] == []


def test_bench_of_a_server(client):
    words = ["--url", client.base_url, "--clients", "1", "--duration", "1", "--picture", PICTURE]
    as_released("bench-url", shape(run_json("bench", *words, env={"TORCHCRATE_TOKEN": "secret"})))
