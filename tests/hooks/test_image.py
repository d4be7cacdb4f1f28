"""The example's hooks, with their package from PyPI, in a real container."""

import json
import shutil

import pytest

from tests.image.conftest import discard, engine  # noqa: F401
from tests.image.support import cache_with, shell
from tests.support import REPOSITORY, torchcrate, torchcrate_json

pytestmark = [pytest.mark.engine, pytest.mark.slow]
# The container's own server, asked from inside it. The placeholder is compared with the package's own.
ASK = """serve 2>/dev/null & python3 - <<'END'
import json, time, urllib.request, blurhash, numpy, PIL.Image
picture = open("/model/sample.png", "rb").read()
for _ in range(1200):
    try:
        answer = json.load(urllib.request.urlopen("http://127.0.0.1:8080/predict", picture))
        break
    except OSError:
        time.sleep(0.1)
small = PIL.Image.open("/model/sample.png").convert("RGB").resize((16, 16))
print(json.dumps([answer, blurhash.encode(numpy.asarray(small).tolist())]))
END
"""


def test_the_example_answers_from_a_reproducible_image(engine, discard, tmp_path):  # noqa: F811
    work = shutil.copytree(REPOSITORY / "examples" / "hooks", tmp_path / "work")
    # A model that is not the user's code, so that the cache holds its export.
    words = ("--model", "squeezenet1_1", "--weights", "none", "--image-size", "64", "--format", "onnx")
    words += ("--device", "cpu", "--hooks", "hooks.py", "--requirements", "requirements.txt")

    def build(**options):
        built = torchcrate_json("image", *words, "--tag", "test-hooks", cwd=work, **options)
        discard.append(built["image_id"])
        return built

    torchcrate("lock", *words, cwd=work)
    first = build()
    discard.insert(0, first["image"])
    answer, placeholder = json.loads(shell(engine, first["image_id"], ASK))
    assert answer["placeholder"] == placeholder and answer["animal"] == "ask a person"
    assert "blurhash" in {wheel["name"] for wheel in first["wheels"]}  # of which the SBOM is made
    assert "blurhash" in (work / "torchcrate.lock").read_text()

    fresh = cache_with(tmp_path / "cache", "wheels")
    assert build(env={"TORCHCRATE_CACHE": fresh})["image_id"] == first["image_id"]

    code = (work / "hooks.py").read_text()
    (work / "hooks.py").write_text(code.replace("ask a person", "unsure"))
    edited = build()
    assert [layer["name"] for layer in edited["layers"] if layer not in first["layers"]] == ["companions"]
    assert edited["smoke"]["prediction"]["result"]["animal"] == "unsure"

    (work / "hooks.py").write_text(f"def later():\n    import yaml\n{code}")  # which only the builder has
    refusal = torchcrate("image", *words, "--tag", "test-hooks", cwd=work, status=1).stderr
    assert "hooks.py:2: No module named 'yaml'" in refusal
