"""Pictures as base64 in JSON, on `/predict` and on KServe's v1 routes."""

import base64
import gzip
import json
import socket
import tracemalloc
from contextlib import suppress
from urllib.parse import urlencode

import pytest

from tests.preprocessing.pictures import cat, plain, saved
from tests.serving.folders import NAME, is_answer_to
from tests.serving.process import started, until
from torchcrate.serving.errors import RequestError
from torchcrate.serving.server.http import json_pictures

# Bytes after the PNG's end make sure that its base64 has padding.
CAT = saved(cat((90, 60)))
CAT += bytes((1 - len(CAT)) % 3)
RED = plain("red")
TEXT, RED_TEXT = (base64.b64encode(data).decode() for data in (CAT, RED))
LINES = base64.encodebytes(CAT).decode()
JSON = json.dumps({"image": TEXT})
V1 = f"/v1/models/{NAME}:predict"

SPELLINGS = {
    "plain": TEXT,
    "data URL": f"data:image/png;base64,{TEXT}",
    "data URL of a wrong type": f"data:image/jpeg;charset=utf-8;base64, {TEXT}",
    "lines": LINES,
    "CRLF": LINES.replace("\n", "\r\n"),
    "lines joined by a shell": " ".join(LINES.split()),
    "URL-safe": base64.urlsafe_b64encode(CAT).decode(),
    "no padding": TEXT.removesuffix("=="),
}
BODIES = {
    "BOM": JSON.encode("utf-8-sig"),
    "PowerShell's UTF-16": JSON.encode("utf-16"),
    "bare line breaks": f'\n {{"image": "{LINES}"}}'.encode(),
    "escapes of PHP and .NET": JSON.replace("/", "\\/").replace("+", "\\u002B").encode(),
}


@pytest.mark.parametrize("path", ["/predict", "/invocations"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_base64(server, path, spelling):
    assert len(set(SPELLINGS.values())) == len(SPELLINGS)
    assert is_answer_to(CAT, server.http.post(path, json={"image": SPELLINGS[spelling]}).json())


@pytest.mark.parametrize("body", BODIES)
def test_spellings_of_json(server, body):
    assert is_answer_to(CAT, server.http.post("/predict", content=BODIES[body]).json())


@pytest.mark.parametrize("body", [JSON, CAT], ids=["json", "raw"])
@pytest.mark.parametrize(
    "kind", ["application/json", "text/plain", "application/x-www-form-urlencoded", "multipart/form-data"]
)
def test_content_decides_and_not_its_type(server, body, kind):
    assert is_answer_to(
        CAT, server.http.post("/predict", content=body, headers={"Content-Type": kind}).json()
    )


def test_a_large_compressed_body(server):
    large = saved(cat((600, 400)), "BMP")
    body = gzip.compress(json.dumps({"image": base64.b64encode(large).decode()}).encode(), 1)
    response = server.http.post("/predict", content=body, headers={"Content-Encoding": "gzip"})
    assert is_answer_to(large, response.json())
    until(lambda: server.metric("torchcrate_memory_used_bytes") == 0)


def test_a_list_gets_a_list_and_a_bad_picture_fails_alone(server):
    first, bad, last = server.http.post("/predict", json={"images": [TEXT, "a.png", RED_TEXT]}).json()[
        "results"
    ]
    assert is_answer_to(CAT, first) and is_answer_to(RED, last)
    assert (bad["name"], bad["status"]) == ("images[1]", 400)
    [only] = server.http.post("/predict", json={"images": [TEXT]}).json()["results"]
    assert is_answer_to(CAT, only)


def test_options_in_the_json(server):
    def count(query="", **options):
        return len(
            server.http.post(f"/invocations{query}", json={"image": TEXT, **options}).json()["predictions"]
        )

    assert [count(top_k=2), count(parameters={"top_k": 3}), count("?top_k=1", top_k=2)] == [2, 3, 1]
    for value in (0, True, [2], "many"):
        assert server.http.post("/predict", json={"image": TEXT, "top_k": value}).status_code == 422


MISTAKES = {
    "b'...'": {"image": str(TEXT.encode())},
    "Python's str()": {"image": f"data:image/png;base64,{TEXT.encode()}"},
    "+ signs": {"image": TEXT.replace("+", " ")},
    "not its name": {"image": "cat.png"},
    "'='": {"image": TEXT + TEXT},
    "not ASCII": {"image": "\ud800é"},
    "cut short": {"image": TEXT[:401]},
    "is empty": {"image": ""},
    "a string": {"image": None},
    "is a list": {"image": [TEXT]},
    "one or more": {"images": []},
    "must be a list": {"images": TEXT},
    "both": {"image": TEXT, "images": [TEXT]},
    "no `image`": {"picture": TEXT},
    ":predict": {"instances": [{"b64": TEXT}]},
    "twice": JSON,
    "no JSON around it": TEXT.encode(),
    "in place of json=": urlencode({"image": TEXT}).encode(),
    "fetches no URLs": b"https://pictures.invalid/cat.png",
    "not an object": [TEXT],
    "double quotes": str({"image": TEXT}).encode(),
    "cannot be read": JSON[:-9].encode(),
    "recursion": b"[" * 100_000,
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_named(server, words):
    body = MISTAKES[words]
    response = server.http.post("/predict", content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == 400 and words in response.json()["error"]


def test_no_url_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as site:
        url = f"http://127.0.0.1:{site.getsockname()[1]}/cat.png"
        for path, body in [
            ("/predict", {"image": url}),
            ("/predict", {"url": url}),
            ("/predict", {"images": [{"image_url": url}]}),
            (V1, {"instances": [url]}),
        ]:
            response = server.http.post(path, json=body)
            assert response.status_code == 400 and "fetches no URLs" in response.json()["error"]
        site.setblocking(False)
        with pytest.raises(BlockingIOError):
            site.accept()


def test_v1_lists_the_model_and_says_that_it_is_ready(server):
    assert server.http.get("/v1/models").json() == {"models": [NAME]}
    assert server.http.get(f"/v1/models/{NAME}").json() == {"name": NAME, "ready": True}
    assert server.http.get("/v1/models/other").status_code == 404
    assert server.http.post("/v1/models/other:predict", json={"instances": [TEXT]}).status_code == 404


@pytest.mark.parametrize("key", ["instances", "inputs"])
def test_v1_takes_the_forms_of_kserve_and_torchserve(server, key):
    forms = [
        {"b64": TEXT},
        {"image": {"b64": TEXT}},
        {"image_bytes": {"b64": TEXT}, "key": "1"},
        {"data": TEXT, "target": 0},
        {"data": {"b64": TEXT}},
        TEXT,
    ]
    *cats, red = server.http.post(V1, json={key: [*forms, {"b64": RED_TEXT}]}).json()["predictions"]
    assert [is_answer_to(CAT, answer) for answer in cats] == [True] * len(forms) and is_answer_to(RED, red)


@pytest.mark.parametrize(
    ("instance", "words"),
    [({"b64": "AAAA"}, "not a picture"), ([[0.5]], "/infer"), ({"b64": TEXT, "data": TEXT}, "under one of")],
)
def test_one_bad_instance_fails_a_v1_request(server, instance, words):
    response = server.http.post(V1, json={"instances": [TEXT, instance]})
    error = response.json()["error"]
    assert response.status_code == 400 and error.startswith("instances[1]: ") and words in error


def test_the_limits_hold(folder, tmp_path):
    with started(folder, tmp_path, max_queue=2, max_pixels=5000, decode_memory_mb=4, max_body_mb=1) as server:
        for path, key in [("/predict", "images"), (V1, "instances")]:
            for pictures, status, words in [
                ([RED_TEXT] * 3, 413, "2 pictures"),
                ([TEXT], 422, "5,000"),
                (["A" * 600_000], 413, "TORCHCRATE_DECODE_MEMORY_MB"),
                (["A" * 1_100_000], 413, "1 MiB"),
            ]:
                response = server.http.post(path, json={key: pictures})
                assert response.status_code == status and words in response.json()["error"]
        assert server.metric("torchcrate_requests_total", route="/v1/models/{model}:predict") == 4


@pytest.mark.parametrize(
    "body",
    [
        lambda: json.dumps({"note": "😀", "image": "data:;base64," + LINES * 20}, ensure_ascii=False),
        lambda: json.dumps({"image": LINES * 20 + "😀"}, ensure_ascii=False),
        lambda: '{"images":[' + "{}," * 20_000 + "0]}",
        lambda: '{"images":[' + '{"a":{"bc":[]}},' * 5000 + "0]}",
    ],
    ids=["picture", "wide text", "objects", "nested objects"],
)
def test_parsing_takes_no_more_memory_than_it_reserves(body):
    data = body().encode()
    tracemalloc.start()
    try:
        with suppress(RequestError):
            json_pictures.images(data, 128)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(data) < peak <= json_pictures.memory(data)
