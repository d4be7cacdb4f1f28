"""Answers that are pictures, vectors or independent scores, on every route."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.preprocessing.pictures import plain
from tests.serving import folders
from tests.serving.folders import LABELS, NAME
from tests.serving.process import started, until
from torchcrate.serving.server.http.options import prefers_png

RED = plain("red")
TEXT = base64.b64encode(RED).decode()
RED_LOGITS = folders.logits_of(np.float32([1, -1, -1]).repeat(32 * 32))[0]
PNG = {"Accept": "image/png"}
HOOKS = """
def postprocess(answer, outputs, picture):
    return picture.reduce(2) if picture.width == 40 else ["wide", picture.width]
"""


def the_answer(server):
    """To RED, which must be the same however it is sent."""
    post = server.http.post
    answer = post("/predict", content=RED).json()
    assert post("/invocations", json={"image": TEXT}).json() == answer
    assert post("/predict", json={"images": [TEXT]}).json() == {"results": [{"name": "images[0]", **answer}]}
    assert post(f"/v1/models/{NAME}:predict", json={"instances": [TEXT]}).json() == {"predictions": [answer]}
    return answer


def opened(data):
    return Image.open(io.BytesIO(data), formats=["PNG"])


def test_multilabel(tmp_path):
    with started(folders.multilabel(tmp_path / "model"), tmp_path) as server:
        best = {LABELS[i]: 1 / (1 + np.exp(-RED_LOGITS[i])) for i in np.argsort(-RED_LOGITS)[:5]}
        scores = {item["label"]: item["score"] for item in the_answer(server)["predictions"]}
        assert scores == pytest.approx(best, abs=1e-5)
        assert server.http.post(f"/predictions/{NAME}", content=RED).json() == scores


def test_embedding(tmp_path):
    with started(folders.embedder(tmp_path / "model"), tmp_path) as server:
        answer = the_answer(server)
        assert answer["embedding"] == pytest.approx(RED_LOGITS, abs=1e-5)
        assert server.http.post(f"/predictions/{NAME}", content=RED, headers=PNG).json() == answer


@pytest.fixture(scope="module")
def enlarger(tmp_path_factory):
    work = tmp_path_factory.mktemp("enlarger")
    with started(folders.inverter(work / "model", factor=8), work, decode_memory_mb=64) as running:
        yield running


@pytest.mark.parametrize("path", ["/predict", "/invocations", f"/predictions/{NAME}"])
@pytest.mark.parametrize(
    "body", [{"content": RED}, {"files": {"f": RED}}, {"json": {"image": TEXT}}], ids=range(3)
)
def test_the_png_itself(enlarger, path, body):
    response = enlarger.http.post(path, headers=PNG, **body)
    assert (response.headers["Content-Type"], response.headers["Vary"]) == ("image/png", "Accept")
    picture = opened(response.content)
    assert (picture.size, picture.getcolors()) == ((320, 240), [(320 * 240, (0, 255, 255))])


def test_json_holds_the_same_png_and_lists_and_errors_stay_json(enlarger):
    png = enlarger.http.post("/predict", content=RED, headers=PNG).content
    assert base64.b64decode(the_answer(enlarger)["png"]) == png
    assert "results" in enlarger.http.post("/predict", json={"images": [TEXT]}, headers=PNG).json()
    assert "error" in enlarger.http.post("/predict", content=b"text", headers=PNG).json()


@pytest.mark.parametrize(
    ("side", "status", "words"), [(1001, 422, "enlarges a picture 8 times"), (300, 413, "DECODE_MEMORY_MB")]
)
def test_an_answer_that_would_be_too_large(enlarger, side, status, words):
    response = enlarger.http.post("/predict", content=plain("red", (side, side)), headers=PNG)
    assert response.status_code == status and words in response.json()["error"]
    until(lambda: enlarger.metric("torchcrate_memory_used_bytes") == 0)


def test_a_grey_model(tmp_path):
    with started(folders.grey_inverter(tmp_path / "model"), tmp_path) as server:
        picture = opened(server.http.post("/predict", content=RED, headers=PNG).content)
        low, high = the_answer(server)["range"]
        assert json.loads(picture.text["range"]) == [low, high] == [-1, 1]
        grey = Image.new("RGB", (1, 1), "red").convert("L").getpixel((0, 0))
        assert np.allclose(np.asarray(picture) / 257, 255 - grey, atol=0.01)
        assert server.http.get(f"/v2/models/{NAME}/config").json()["input"][0]["dims"] == [1, 32, 32]
        tensor = {"name": "input", "datatype": "FP32", "shape": [1, 1, 32, 32], "data": [0.5] * 1024}
        [output] = server.http.post(f"/v2/models/{NAME}/infer", json={"inputs": [tensor]}).json()["outputs"]
        assert output["data"] == [-0.5] * 1024


def test_a_hooks_picture_and_its_other_results(tmp_path):
    folder = folders.hooked(tmp_path / "model", HOOKS)
    wide = base64.b64encode(plain("red", (90, 30))).decode()
    with started(folder, tmp_path) as server:
        post = server.http.post
        assert opened(post("/predict", content=RED, headers=PNG).content).size == (20, 15)
        assert post(f"/predictions/{NAME}", json={"image": wide}, headers=PNG).json() == ["wide", 90]
        [listed] = post("/predict", json={"images": [wide]}).json()["results"]
        assert listed == {"name": "images[0]", "result": ["wide", 90]}
        assert post(f"/v1/models/{NAME}:predict", json={"instances": [wide]}).json() == {
            "predictions": [["wide", 90]]
        }


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("image/png", True),
        ("Image/*", True),
        ("image/png, */*", True),
        ("application/json;q=0.5, image/png", True),
        ("", False),
        ("*/*", False),
        ("application/json, image/png", False),
        ("image/png; q=0.5, */*", False),
        ("image/png;q=0", False),
        ("image/png;q=high", False),
        ("text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2", False),
    ],
)
def test_accept(accept, expected):
    assert prefers_png(accept) is expected
