"""A build context replaces an earlier one, and nothing of the user's."""

from pathlib import Path

import pytest

from torchcrate.builder.errors import InputError
from torchcrate.builder.image import build_context, tar
from torchcrate.builder.image.dockerfile import Dockerfile
from torchcrate.builder.image.layers import layer_at

CONTEXT = Path("context")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, private_cache):
    monkeypatch.chdir(tmp_path)


def put(path, text="mine"):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write(name, files={}, inputs={}):  # noqa: B006
    Path("layer.tar").write_bytes(b"".join(tar.stream([tar.from_bytes(name, b"data")])))
    build_context.check(CONTEXT, inputs)
    build_context.write(
        Dockerfile(f"# {name}", files), [layer_at("model", Path("layer.tar"))], CONTEXT, inputs
    )


def held():
    files = (path for path in CONTEXT.rglob("[!.]*") if path.is_file())
    return {path.relative_to(CONTEXT).as_posix(): path.read_text() for path in files}


def test_an_earlier_context_is_replaced():
    write("old", {"files/a": put("a")})
    put(CONTEXT / "notes")
    write("new")
    assert held() == {"Dockerfile": "# new", "layers/model/new": "data", "notes": "mine"}


def test_one_from_the_first_release_is_replaced():
    for name in ("Dockerfile", "layers/model/old", "files/a"):
        put(CONTEXT / name, "old")
    put(CONTEXT / ".torchcrate-context", "files/a")
    write("new")
    assert held() == {"Dockerfile": "# new", "layers/model/new": "data"}


@pytest.mark.parametrize("name", ["Dockerfile", "layers/model/old", "layers/mine", "files/a"])
def test_a_file_that_the_user_added_or_changed(name):
    write("old")
    put(CONTEXT / name)
    before = held()
    with pytest.raises(InputError, match=f"{name} is in the way"):
        write("new", {"files/a": put("a", "the template's")})
    assert held() == before


def test_the_template_is_not_replaced():
    write("old")
    with pytest.raises(InputError, match=r"inputs \(TEMPLATE\)"):
        write("new", inputs={"TEMPLATE": CONTEXT / "Dockerfile"})


def test_copies_that_became_the_templates_own_files_stay():
    write("old", {"files/a": put("a")})
    write("new", {"files/a": CONTEXT / "files/a"})
    write("newer")
    assert held()["files/a"] == "mine"
