"""Hooks in their real processes: the export's workers, and a server."""

import base64
import json
import sys

import pytest
from PIL import Image

from tests.preprocessing.pictures import saved
from tests.serving.grpc_client import answers, connected, pictures
from tests.serving.process import started
from torchcrate.builder.errors import StepError

pytestmark = pytest.mark.slow
BY_WIDTH = """
import sys, time
from torchcrate.preprocessing.errors import PictureError
sys.hooks_were_here = True

def preprocess(picture):
    if picture.width == 11:
        raise PictureError("Come closer.")
    return picture

def postprocess(answer, outputs, picture):
    if picture.width == 12:
        sys.exit("twelve")
    if picture.width == 13:
        time.sleep(600)
    return [answer["predictions"][0]["label"], picture.width]
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_an_exception_fails_its_request_and_a_hang_fails_liveness(hooked, tmp_path, workers):
    export = hooked(BY_WIDTH)
    assert not hasattr(sys, "hooks_were_here")
    with started(export.folder.path, tmp_path, inference_timeout=3, workers=workers) as server:

        def post(width):
            return server.http.post("/predict", content=saved(Image.new("RGB", (width, 9), "blue"), "PNG"))

        assert (post(11).status_code, post(11).json()["error"]) == (400, "Come closer.")
        assert post(12).status_code == 500 and "mine.py:12" in post(12).json()["error"]
        assert post(10).json() == ["blue", 10] and server.http.get("/v2/health/live").status_code == 200
        hung = post(13)
        assert hung.status_code == 500 and "TORCHCRATE_INFERENCE_TIMEOUT" in hung.json()["error"]
        assert server.http.get("/v2/health/live").status_code == post(10).status_code == 503


def test_hooks_cover_every_way_to_send_a_picture_and_no_tensor(hooked, tmp_path):
    export = hooked("""
        def preprocess(picture):
            return picture.crop((0, 0, 4, 9))

        def postprocess(answer, outputs, picture):
            return [answer["predictions"][0]["label"], picture.width]
    """)
    mostly_blue = Image.new("RGB", (20, 9), "blue")
    mostly_blue.paste("red", (0, 0, 4, 9))
    file, info = saved(mostly_blue, "PNG"), export.folder.info
    text = base64.b64encode(file).decode()
    settings = {"grpc_port": 0, "workers": 2, "speed_ups": "default,device-normalise"}
    with started(export.folder.path, tmp_path, **settings) as server, connected(server) as client:

        def infer(**tensor):
            return server.http.post(f"/v2/models/{info.name}/infer", json={"inputs": [tensor]}).json()

        v1 = server.http.post(f"/v1/models/{info.name}:predict", json={"instances": [{"b64": text}]})
        v2 = infer(name="image", datatype="BYTES", shape=[1], data=[text])["outputs"][-1]["data"]
        over_grpc = answers(client.call(pictures(file, model_name=info.name)))
        assert v1.json()["predictions"] == list(map(json.loads, v2)) == over_grpc == [["red", 20]]
        assert not server.events("hooks skipped")
        raw = infer(name=info.input.name, datatype="FP32", shape=[1, 3, 32, 32], data=[1] * 3 * 32 * 32)
        assert [output["data"] for output in raw["outputs"]] == [[1, 1, 1]]
        assert server.events("hooks skipped")


def test_a_hang_fails_the_build_with_its_line(hooked, monkeypatch):
    monkeypatch.setenv("TORCHCRATE_INFERENCE_TIMEOUT", "1")
    with pytest.raises(StepError, match=r"mine\.py:3: preprocess did not finish within 1 s"):
        hooked("import time\ndef preprocess(picture):\n    time.sleep(600)")


def test_a_result_in_the_order_of_a_set_is_refused(hooked):
    with pytest.raises(StepError, match="another result each time"):
        hooked("def postprocess(a, o, p): return list(set('abcdefghijklmnop'))")
