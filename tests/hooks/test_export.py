"""Hooks in an export: what they are given, what they may return, and what the proof and the gate then say."""

import io
import json
import logging

import numpy as np
import pytest
from PIL import Image
from torch import nn

from tests.accuracy.sets import write
from tests.export.making import verdict_of
from torchcrate.builder.errors import TorchcrateError
from torchcrate.builder.export.accuracy import describe
from torchcrate.serving import runtimes
from torchcrate.serving.predictor import Predictor

pytestmark = pytest.mark.usefixtures("workers_here")
POST = "def postprocess(answer, outputs, picture):\n    "
PRE = "def preprocess(picture):\n    "
RIGHT_HALF = f"{PRE}return picture.crop((picture.width // 2, 0, *picture.size))\n"


def red_and_blue():
    """Mostly red, but its right half is mostly blue."""
    picture = Image.new("RGB", (80, 20), "red")
    picture.paste("blue", (50, 0, 80, 20))
    return picture


def answer_of(export, picture):
    picture.save(file := io.BytesIO(), "PNG")
    predictor = Predictor.of(export.folder)
    return predictor.predict(runtimes.load(export.folder, "cpu"), [predictor.preprocess(file.getvalue())])[0]


def test_both_hooks_and_numpy_values(hooked):
    result = (
        "{'best': answer['predictions'][0]['label'], 7: (np.int64(picture.width), np.bool_(1)), 'all': v}"
    )
    export = hooked(f"import numpy as np\n{RIGHT_HALF}{POST}(v,) = outputs.values()\n    return {result}")
    answer = json.loads(json.dumps(answer_of(export, red_and_blue())))
    assert answer == {"best": "blue", "7": [80, True], "all": pytest.approx([0.25, 0, 0.75], abs=0.01)}
    assert verdict_of(export.folder).passed
    assert (
        json.loads((export.folder.path / "model.json").read_text())["format_version"] > 1
    )  # 0.1.0 refuses it


def test_an_array_is_the_models_input_and_a_picture_may_be_the_result(hooked):
    array = "np.asarray(picture.resize((32, 32))).transpose(2, 0, 1)"
    colour = "Image.new('RGB', (2, 1), tuple(int(v) for v in next(iter(outputs.values()))))"
    export = hooked(f"import numpy as np\nfrom PIL import Image\n{PRE}return {array}\n{POST}return {colour}")
    result = answer_of(export, Image.new("RGB", (9, 9), (10, 200, 30)))
    picture = Image.open(io.BytesIO(Predictor.of(export.folder).png(result)))
    assert result["size"] == [1, 2] and picture.getpixel((0, 0)) == (10, 200, 30)
    assert verdict_of(export.folder).passed and export.folder.info.provenance["recipe"] == "given"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x = 1\nimport absent_package", "mine.py:2: .*absent_package.*REQUIREMENTS"),
        (f"{POST}if not answer:\n        import absent_package\n    return 1", "mine.py:3: .*REQUIREMENTS"),
        ("x = 1\ndef postprocess(:", "mine.py:2: .*SyntaxError"),
        ("def post_process(a, b, c): ...", "defines no hook"),
        (f"{PRE}return picture\ndef post_process(a, b, c): ...", "mine.py:3: .*Name it postprocess"),
        ("\n\ndef postprocess(answer): ...", r"mine.py:1: .*\(answer, outputs, picture\)"),
        (f"async {PRE}return picture", "plain function"),
        (f"{POST}x = 1\n    return answer['nope']", "mine.py:3: postprocess raised KeyError"),
        (f"{PRE}raise SystemExit(0)", "mine.py:2: preprocess raised SystemExit"),
        (f"{POST}return {{'a': [1, {{2}}]}}", r"mine.py:1: .*not JSON: result\['a'\]\[1\] is of type set"),
        (f"{POST}return [float('nan')]", r"result\[0\] is nan"),
        (f"{POST}return 2**70", "not JSON"),
        (f"{POST}answer['a'] = 1", "returned None"),
        (f"{PRE}picture.thumbnail((9, 9))", "mine.py:1: preprocess returned a value of type NoneType"),
        (f"{PRE}return picture.convert('F')", "mode F"),
        (f"import numpy\n{PRE}return numpy.asarray(picture)", r"mine.py:2: .*the model takes \(3, 32, 32\)"),
        (f"import uuid\n{POST}return str(uuid.uuid4())", "mine.py:2: postprocess gives another result"),
        (f"import random\n{PRE}return picture.rotate(random.random() * 360)", "another result"),
    ],
)
def test_a_fault_fails_the_export_with_its_line(hooked, code, words):
    with pytest.raises(TorchcrateError, match=words):
        hooked(code)


def test_an_edit_is_never_stale_and_an_edited_folder_fails_its_check(hooked):
    first, second = (hooked(f"{POST}return {{'mask': {n}, 'png': 'text'}}") for n in (1, 2))
    assert [answer_of(each, red_and_blue())["mask"] for each in (first, second)] == [1, 2]
    stored = json.loads(second.folder.answer_file.read_text())
    del stored["result"]["png"]
    second.folder.answer_file.write_text(json.dumps(stored))
    assert "result has the keys" in verdict_of(second.folder).reason
    moved = first.folder.path.rename(first.folder.path.with_name("moved"))
    (moved / "mine.py").write_text(f"{POST}return 3")
    assert "not the file that was verified" in verdict_of(first.folder.open(moved)).reason


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (RIGHT_HALF, "100.0% (1 of 1)"),
        (f"{RIGHT_HALF}{POST}return 'any'", "100.0% (1 of 1) before postprocess"),
        (
            f"{RIGHT_HALF}{POST}return {{'predictions': answer['predictions'][::-1]}}",
            "0.0% (0 of 1) after postprocess, and 100.0% before it",
        ),
    ],
)
def test_the_gate_says_what_it_measured(hooked, tmp_path, code, said):
    write(tmp_path / "set" / "blue" / "a.png", red_and_blue())
    assert describe(hooked(code, validate=tmp_path / "set").report["accuracy"]) == said


def test_the_gate_names_the_picture_on_which_a_hook_fails(hooked, tmp_path):
    write(tmp_path / "set" / "blue" / "a.png", red_and_blue())
    with pytest.raises(TorchcrateError, match=r"a\.png: mine\.py:2: postprocess raised ZeroDivisionError"):
        hooked(f"{POST}return 1 / (picture.width - 80)", validate=tmp_path / "set")


def test_a_mask_lies_in_the_cropped_picture_and_is_not_measured_against_the_whole(hooked, tmp_path, caplog):
    caplog.set_level(logging.INFO, "torchcrate")
    export = hooked(RIGHT_HALF, nn.Identity(), task="segmentation")
    assert answer_of(export, red_and_blue())["size"] == [20, 40]
    assert "lie in the picture that preprocess returns" in caplog.text
    write(tmp_path / "set" / "images" / "a.png", red_and_blue())
    write(tmp_path / "set" / "masks" / "a.png", Image.fromarray(np.full((20, 80), 2, np.uint8)))
    with pytest.raises(TorchcrateError, match="do not lie in the pixels of its labels"):
        hooked(RIGHT_HALF, nn.Identity(), task="segmentation", validate=tmp_path / "set")
