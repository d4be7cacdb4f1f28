"""Hooks in their real processes: the export's workers, and a server."""

import sys

import pytest
from PIL import Image

from tests.preprocessing.pictures import saved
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


def test_an_exception_fails_its_request_and_a_hang_fails_liveness(hooked, tmp_path):
    export = hooked(BY_WIDTH)
    assert not hasattr(sys, "hooks_were_here")
    with started(export.folder.path, tmp_path, inference_timeout=3) as server:

        def post(width):
            return server.http.post("/predict", content=saved(Image.new("RGB", (width, 9), "blue"), "PNG"))

        assert (post(11).status_code, post(11).json()["error"]) == (400, "Come closer.")
        assert post(12).status_code == 500 and "mine.py:12" in post(12).json()["error"]
        assert post(10).json() == ["blue", 10] and server.http.get("/v2/health/live").status_code == 200
        hung = post(13)
        assert hung.status_code == 500 and "TORCHCRATE_INFERENCE_TIMEOUT" in hung.json()["error"]
        assert server.http.get("/v2/health/live").status_code == post(10).status_code == 503


def test_a_hang_fails_the_build_with_its_line(hooked, monkeypatch):
    monkeypatch.setenv("TORCHCRATE_INFERENCE_TIMEOUT", "1")
    with pytest.raises(StepError, match=r"mine\.py:3: preprocess did not finish within 1 s"):
        hooked("import time\ndef preprocess(picture):\n    time.sleep(600)")


def test_a_result_in_the_order_of_a_set_is_refused(hooked):
    with pytest.raises(StepError, match="another result each time"):
        hooked("def postprocess(a, o, p): return list(set('abcdefghijklmnop'))")
