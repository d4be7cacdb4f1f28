"""The OpenAPI document against a real server, with the requests that schemathesis derives from it."""

import base64

import pytest
import schemathesis
from schemathesis.engine import Status, events, from_schema

from tests.preprocessing.pictures import HEIC, plain
from tests.serving import folders
from tests.serving.process import started
from torchcrate.serving.server.http.app import GUARDED_ROUTES, HEALTH_ROUTES

RED = plain("red")
TEXT = base64.b64encode(RED).decode()
AUTHORIZED = {"Authorization": "Bearer s3cret"}
INFER = "/v2/models/{model}/infer"
CONFIG = {
    "seed": 1,
    "headers": AUTHORIZED,
    "generation": {"max-examples": 5, "database": "none", "no-shrink": True},
    "phases": {"examples": {"enabled": False}, "stateful": {"enabled": False}},
    "parameters": {"path.model": folders.NAME},
    # Its default list lacks 413, which refuses a tensor of too many rows.
    "checks": {"negative_data_rejection": {"expected-statuses": [400, 404, 413, 422]}},
}
# No schema can say which bytes are a picture, or that a tensor has as many numbers as its shape.
UNTYPED_BODIES = {
    "include-path-regex": "^/(predict|invocations)|/infer$|:predict$",
    "checks": {"positive_data_acceptance": {"expected-statuses": [200, 400]}},
}
FUZZED = ("classifier", "detector", "segmenter")
OTHERS = ("multilabel", "embedder", "inverter", "grey_inverter")
# The other routes are the same for every task.
ONLY_BY_TASK = {"exclude-path-regex": "^/predict$|model./infer$", "enabled": False}


@pytest.fixture(scope="module", params=[*FUZZED, *OTHERS])
def served(request, tmp_path_factory):
    work = tmp_path_factory.mktemp(request.param)
    with started(getattr(folders, request.param)(work / "model"), work, token="s3cret") as server:
        server.http.headers.update(AUTHORIZED)
        operations = [UNTYPED_BODIES] if request.param == "classifier" else [UNTYPED_BODIES, ONLY_BY_TASK]
        config = schemathesis.Config.from_dict({**CONFIG, "base-url": server.url, "operations": operations})
        document = server.http.get("/openapi.json").json()
        yield server, schemathesis.openapi.from_dict(document, config=config)


def test_the_document_lists_every_route(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    described = {path: item.keys() - {"parameters"} for path, item in paths.items()}
    routes = HEALTH_ROUTES + GUARDED_ROUTES
    assert described == {path: set(methods.lower().split()) for methods, path, *_ in routes}
    operations = [paths[path][method] for path in described for method in described[path]]
    assert all(operation["summary"] for operation in operations)
    assert len({operation["operationId"] for operation in operations}) == len(operations)


@pytest.mark.slow
@pytest.mark.parametrize("served", FUZZED, indirect=True)
def test_schemathesis_finds_no_disagreement(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    _, schema = served
    passed, problems = set(), []
    for event in from_schema(schema).execute():
        if isinstance(event, events.NonFatalError | events.FatalError):
            problems.append(event)
        elif isinstance(event, events.ScenarioFinished):
            checks = (check for found in event.recorder.checks.values() for check in found)
            problems += [(event.label, check.failure_info) for check in checks if check.failure_info]
            if event.status is Status.SUCCESS:
                passed.add(event.label)
    assert problems == []
    assert {"POST /predict", f"POST {INFER}"} <= passed
    assert passed == {operation.ok().label for operation in schema.get_all_operations()}


@pytest.mark.slow
def test_answers_match_the_document(served):
    """Generated requests hold no picture and no whole tensor, so they never get an answer."""
    server, schema = served
    channels = server.http.get(f"/v2/models/{folders.NAME}").json()["inputs"][0]["shape"][1]
    shape = [1, channels, 32, 32]
    tensor = {"name": "input", "datatype": "FP32", "shape": shape, "data": [0.5] * (channels * 1024)}
    for path, status, body in [
        ("/predict", 200, {"content": RED}),
        ("/predict", 200, {"files": [("f", RED), ("f", HEIC)]}),
        ("/predict", 400, {"files": [("f", HEIC), ("f", HEIC)]}),
        ("/predictions/{model}", 200, {"content": RED}),
        ("/predict", 200, {"json": {"image": TEXT}}),
        ("/invocations", 200, {"json": {"images": [TEXT, "?"]}}),
        ("/v1/models/{model}:predict", 200, {"json": {"instances": [{"b64": TEXT}]}}),
        ("/predict", 200, {"content": RED, "headers": {"Accept": "image/png"}}),
        (INFER, 200, {"json": {"id": "one", "inputs": [tensor]}}),
    ]:
        response = server.http.post(path.format(model=folders.NAME), **body)
        assert response.status_code == status
        response.request.read()
        schema[path]["POST"].validate_response(response)
