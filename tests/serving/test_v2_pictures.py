"""Picture files as the input `image` of the Open Inference Protocol over HTTP."""

import base64
import json

import pytest

from tests.preprocessing.pictures import cat, saved
from tests.serving.folders import NAME, is_answer_to

pytestmark = pytest.mark.slow
CAT, OTHER = saved(cat((60, 40))), saved(cat((40, 90)).rotate(90))
TEXTS = [base64.b64encode(picture).decode() for picture in (CAT, OTHER)]


def infer(server, data, shape, **fields):
    image = {"name": "image", "datatype": "BYTES", "shape": shape, "data": data}
    return server.http.post(f"/v2/models/{NAME}/infer", json={"inputs": [image], **fields})


@pytest.mark.parametrize(
    ("data", "shape"), [(TEXTS, [2]), (TEXTS, [2, 1]), ([[text] for text in TEXTS], [2, 1])]
)
def test_pictures_are_answered_in_order(server, data, shape):
    logits, answer = infer(server, data, shape, parameters={"top_k": 3}).json()["outputs"]
    assert (logits["shape"], answer["shape"], answer["datatype"]) == ([2, 10], [2], "BYTES")
    for picture, text in zip((CAT, OTHER), answer["data"], strict=True):
        assert is_answer_to(picture, json.loads(text)) and len(json.loads(text)["predictions"]) == 3


def test_boxes_are_the_pictures_in_the_answer_and_the_models_in_its_output(detector):
    wanted = {"outputs": [{"name": "answer"}, {"name": "boxes"}], "parameters": {"min_score": 0.5}}
    answer, boxes = infer(detector, TEXTS[:1], [1], **wanted).json()["outputs"]
    assert [found["box"] for found in json.loads(answer["data"][0])["detections"]] == [[15, 10, 45, 30]]
    assert boxes["data"][:4] == [8, 8, 24, 24]


@pytest.mark.parametrize(
    ("data", "shape", "status", "cause"),
    [
        (TEXTS, [1], 400, "`data` has 2"),
        (TEXTS, [1, 2], 400, "Give [N]"),
        ([], [0], 400, "Give [N]"),
        ([1], [1], 400, "must be a string"),
        (["cat.png"], [1], 400, "not base64"),
        ([TEXTS[0], "AAAA"], [2], 400, "Picture 2 of 2"),
        (TEXTS, [129], 413, "128 pictures"),
    ],
)
def test_a_bad_request_gets_its_cause(server, data, shape, status, cause):
    response = infer(server, data, shape)
    assert response.status_code == status and cause in response.json()["error"]
