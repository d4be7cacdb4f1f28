"""An int8 model in a real container."""

import json

import pytest

from tests.image.conftest import discard, engine  # noqa: F401
from tests.image.support import shell
from tests.int8 import colours
from tests.support import torchcrate_json

pytestmark = [pytest.mark.engine, pytest.mark.slow]
# The container's own server, asked from inside it.
ASK = """serve 2>/dev/null & python3 - <<'END'
import io, json, time, urllib.request, PIL.Image
def label(colour):
    PIL.Image.new("RGB", (40, 30), colour).save(file := io.BytesIO(), "PNG")
    for _ in range(1200):
        try:
            answer = json.load(urllib.request.urlopen("http://127.0.0.1:8080/predict", file.getvalue()))
            return answer["predictions"][0]["label"]
        except OSError:
            time.sleep(0.1)
print(json.dumps([label(colour) for colour in ("blue", "red", "green")]))
END
"""


@pytest.mark.parametrize(("runtime", "suffix"), [("onnxruntime", ""), ("openvino", "-openvino")])
def test_an_int8_image_answers(engine, discard, tmp_path, runtime, suffix):  # noqa: F811
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue")
    built = torchcrate_json(
        *("image", "--model", f"{colours.__file__}:model", "--model-args", '{"ruined": [3]}'),
        *("--weights", "none", "--name", "colours", "--labels", "labels.txt", "--image-size", "32"),
        *("--format", "onnx", "--device", "cpu", "--precision", "int8", "--runtime", runtime),
        *("--calibrate", colours.pictures(tmp_path / "photos")),
        cwd=tmp_path,
    )
    discard.extend([built["image"], built["image_id"]])
    assert built["image"] == f"colours:cpu-32-1-int8-onnx{suffix}"
    assert built["verification"]["int8"]["left_in_fp32"] == ["conv3"]
    assert json.loads(shell(engine, built["image_id"], ASK)) == ["blue", "red", "green"]
