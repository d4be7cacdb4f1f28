"""REQUIREMENTS: the file, its resolution with the runtime's wheels, and its packages on this machine."""

import json
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

from tests.builder.test_wheels import index, make_wheel  # noqa: F401
from tests.serving.process import started
from tests.support import CAT, REPOSITORY, TORCHCRATE
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.image.lockfile import Lock
from torchcrate.builder.image.wheels import requirements, resolution, unpack, user_packages
from torchcrate.preprocessing.decode import decode
from torchcrate.preprocessing.errors import PictureError

HEIC = REPOSITORY / "tests" / "fixtures" / "turned-cat.heic"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "base.txt").write_text("zxing-cpp")
    text = "# café\r\n\r\nScikit_Image >= 0.2 # why\r\n-r more/base.txt\r\nshapely\\\r\n  <3\r\n"
    (file := tmp_path / "requirements.txt").write_bytes(text.encode(encoding))
    assert requirements.read(file) == ("scikit-image>=0.2", "shapely<3", "zxing-cpp")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--extra-index-url https://me:secret@example.com", "PACKAGE_INDEX"),
        ("a==1 \\\n --hash=sha256:00", "torchcrate lock"),
        ("git+https://example.com/a.git", "cannot be locked"),
        ("a @ file:///a.whl", "cannot be locked"),
        ("-e .", "cannot be locked"),
        ("-c pins.txt", "constraints"),
        ("-r requirements.txt", "in turn"),
        ("-r absent.txt", "no file"),
        ("numpy=1.26", "not a requirement"),
    ],
)
def test_a_line_that_cannot_be_locked_is_refused_by_its_number(tmp_path, line, words):
    (file := tmp_path / "requirements.txt").write_text(f"shapely\n{line}\n")
    with pytest.raises(InputError, match=rf"(?s)requirements\.txt:2 .*{words}") as refusal:
        requirements.read(file)
    assert "secret" not in str(refusal.value)


def test_a_users_wheel_keeps_the_files_that_a_runtimes_does_without(tmp_path):
    wheel = make_wheel(tmp_path, "lazy", "1", files={"lazy/__init__.pyi": b""})
    assert "lazy/__init__.pyi" in [file.path for file in unpack.wheel_files(wheel, whole=True)]


def test_the_refusal_of_heic_names_the_remedy():
    with pytest.raises(PictureError, match="REQUIREMENTS file that lists pi-heif"):
        decode(HEIC.read_bytes())


@pytest.mark.slow
def test_requirements_are_resolved_with_the_runtime(index, tmp_path):  # noqa: F811
    index.add("engine", "1", requires=["shared>=2", "networkx"])
    for name, version in (("shared", "1"), ("shared", "2"), ("shared", "3"), ("networkx", "1")):
        index.add(name, version)
    index.add("mine", "1", requires=["networkx", "shared"])
    runtime = resolution.resolve(needs := index.needs("engine"))
    index.add("shared", "4")

    def chosen(*lines):
        (file := tmp_path / "requirements.txt").write_text("\n".join(lines))
        with requirements.blamed(file):
            return user_packages.with_runtime(replace(needs, requirements=requirements.read(file)), runtime)

    def added(*lines):
        return {wheel.name: wheel.version for wheel in chosen(*lines) if wheel not in runtime}

    assert added("mine") == {"mine": "1", "networkx": "1"}
    assert added("shared<3") == {"shared": "2"}
    with pytest.raises(StepError, match=r"(?s)engine.*requirements\.txt:2: shared<2"):
        chosen("mine", "shared<2")
    lock = Lock(runtimes={str(needs): runtime, str(replace(needs, requirements=("mine",))): chosen("mine")})
    assert lock.user_versions(("mine",), "3.12") == {"mine": "1", "networkx": "1"}


@pytest.mark.slow
def test_a_package_that_this_machine_lacks_and_an_edited_requirement(index, hooked, tmp_path):  # noqa: F811
    for version in "12":
        index.add("mine", version, files={"my_numbers.py": f"N = {version}".encode()})
    code = "import my_numbers\ndef postprocess(*_): return my_numbers.N"
    for line, number in (("mine", 2), ("mine<2", 1)):
        (file := tmp_path / "requirements.txt").write_text(line)
        export = hooked(code, requirements=file, package_index=f"{index.url}/simple")
        assert export.report["prediction"] == {"result": number}
    assert not find_spec("my_numbers")


@pytest.mark.slow
def test_heic_is_read_upright_and_within_the_limits(hooked, tmp_path):
    """The file is the bundled cat at 96x64, stored on its side as a phone does."""
    (file := tmp_path / "requirements.txt").write_text("pi-heif")
    code = "import numpy\ndef postprocess(a, o, picture): return numpy.asarray(picture.resize((96, 64)))"
    folder = hooked(code, requirements=file).folder.path
    serve = [*TORCHCRATE, "serve"]
    with started(folder, tmp_path, serve, max_pixels=96 * 64) as server:
        answer = server.http.post("/predict", content=HEIC.read_bytes())
        upright = np.asarray(Image.open(CAT).convert("RGB").resize((96, 64)))
        assert np.abs(np.array(answer.json()) - upright).mean() < 5
        cut = server.http.post("/predict", content=HEIC.read_bytes()[:-900])
        assert cut.status_code == 400 and "damaged" in cut.json()["error"]
    with started(folder, tmp_path, serve, max_pixels=96 * 64 - 1) as server:
        assert server.http.post("/predict", content=HEIC.read_bytes()).status_code == 422
    assert json.loads((folder / "model.json").read_text())["requirements"] == ["pi-heif"]
