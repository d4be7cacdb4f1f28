"""Cross-origin requests, and the request ID."""

import uuid

import pytest

from tests.preprocessing.pictures import plain
from tests.serving.folders import NAME
from tests.serving.process import started, until
from torchcrate.serving.errors import ConfigError
from torchcrate.serving.server import request_id
from torchcrate.serving.server.config import Config

RED = plain("red")
SITE, OTHER = "https://app.example.com", "https://app.example.com.example.org"
TOKEN = {"Authorization": "Bearer s3cret"}
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type,x-request-id",
}
ALLOWED = "Access-Control-Allow-Origin"


@pytest.fixture(scope="module")
def shared(folder, tmp_path_factory):
    settings = {"token": "s3cret", "cors_origins": f"http://localhost:3000, {SITE}/", "max_body_mb": 1}
    with started(folder, tmp_path_factory.mktemp("shared"), **settings) as running:
        yield running


def test_no_site_is_allowed_by_default(server):
    assert ALLOWED not in server.http.options("/predict", headers={"Origin": SITE, **PREFLIGHT}).headers
    assert ALLOWED not in server.http.post("/predict", content=RED, headers={"Origin": SITE}).headers


def test_a_preflight_needs_no_token(shared):
    response = shared.http.options("/predict", headers={"Origin": SITE, **PREFLIGHT})
    assert (response.status_code, response.headers[ALLOWED]) == (200, SITE)
    assert response.headers["Access-Control-Allow-Headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    assert shared.http.post("/predict", content=RED, headers={"Origin": SITE, **PREFLIGHT}).status_code == 401


@pytest.mark.parametrize(
    ("status", "path", "body", "token"),
    [
        (200, "/predict", RED, TOKEN),
        (400, "/predict", b"text", TOKEN),
        (401, "/predict", RED, {}),
        (404, "/nowhere", RED, TOKEN),
        (413, "/predict", bytes(2 << 20), TOKEN),
    ],
    ids=range(5),
)
def test_a_page_can_read_answers_and_errors(shared, status, path, body, token):
    response = shared.http.post(path, content=body, headers={"Origin": SITE, "X-Request-ID": "a1", **token})
    assert (response.status_code, response.headers[ALLOWED]) == (status, SITE)
    assert response.headers["X-Request-ID"] == "a1"
    exposed = set(response.headers["Access-Control-Expose-Headers"].lower().split(", "))
    assert {"x-request-id", "retry-after", "x-torchcrate-weights"} <= exposed


def test_another_site_cannot(shared):
    assert ALLOWED not in shared.http.options("/predict", headers={"Origin": OTHER, **PREFLIGHT}).headers
    assert (
        ALLOWED not in shared.http.post("/predict", content=RED, headers={"Origin": OTHER, **TOKEN}).headers
    )


@pytest.mark.parametrize("ending", [":predict", "%3Apredict", ":predict%0A"])
def test_v1_readiness_does_not_open_predict(shared, ending):
    assert shared.http.post(f"/v1/models/{NAME}{ending}", json={}).status_code == 401


def test_origins_are_written_as_browsers_send_them():
    given = "HTTPS://App.Example.com:443/ http://[::1]:80,http://a:443, capacitor://localhost *"
    expected = (SITE, "http://[::1]", "http://a:443", "capacitor://localhost", "*")
    assert Config.read({"TORCHCRATE_CORS_ORIGINS": given}).cors_origins == expected


@pytest.mark.parametrize(
    "origin",
    ["example.com", "localhost:3000", f"{SITE}/app", "https://*.example.com", "null", "http://a:70000", "1"],
)
def test_a_malformed_origin_is_refused(origin):
    with pytest.raises(ConfigError, match="is not an origin"):
        Config.read({"TORCHCRATE_CORS_ORIGINS": f"{SITE},{origin}"})


def logged(server, identifier):
    return until(lambda: [line for line in server.events("request") if line["request_id"] == identifier])


def test_a_given_id_is_returned_and_logged_as_text(server):
    given = 'Root=1-67891233; "},{"level": %s \\n'
    response = server.http.post("/predict", content=b"text", headers={"X-Request-ID": given})
    assert response.headers["X-Request-ID"] == given
    assert [line["status"] for line in logged(server, given)] == [400]


def test_otherwise_one_is_made(server):
    headers = [{}, {}, *({"X-Request-ID": text.encode()} for text in ("", "x" * 129, "café", "a\tb"))]
    made = [server.http.post("/predict", content=RED, headers=one).headers["X-Request-ID"] for one in headers]
    assert len({uuid.UUID(text) for text in made}) == len(headers)
    assert all(len(logged(server, text)) == 1 for text in made)


def test_an_id_cannot_add_a_line():
    assert uuid.UUID(request_id.taken_or_made("a\r\nSet-Cookie: b"))
