"""What a checkout gives: a whole wheel, and a build environment without the developers' tools."""

import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import REPOSITORY

PACKAGES = ("builder", "serving", "preprocessing")
LOOSE_FILES = ("__init__.py", "py.typed", "Dockerfile.template")


@pytest.mark.slow
def test_a_checkout_without_symbolic_links_gives_a_whole_wheel(tmp_path):
    checkout = tmp_path / "torchcrate-main"
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "out")
    shutil.copytree(REPOSITORY, checkout, symlinks=True, ignore=left_out)
    # Where git may not make a link, it writes a file that holds the link's target.
    for link in [path for path in checkout.rglob("*") if path.is_symlink()]:
        target = str(link.readlink())
        link.unlink()
        link.write_text(target)
    sources = [path for name in PACKAGES for path in (REPOSITORY / name).rglob("*") if path.is_file()]
    names = [path.relative_to(REPOSITORY).as_posix() for path in sources if "__pycache__" not in path.parts]
    expected = {f"torchcrate/{name}" for name in (*names, *LOOSE_FILES)}

    # With no --wheel, the wheel is made from the source distribution, which must so be whole too.
    command = [sys.executable, "-m", "build", "--no-isolation", f"--outdir={tmp_path}", checkout]
    built = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout + built.stderr
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as opened:
        assert {name for name in opened.namelist() if ".dist-info/" not in name} == expected


def pinned(lock_file):
    return set(re.findall(r"(?m)^([a-z][\w.-]*)==", (REPOSITORY / lock_file).read_text()))


def test_make_image_installs_no_test_or_lint_tool():
    command = ["make", "--dry-run", "--always-make", "image"]
    steps = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=True).stdout
    # Without the argument `dev`, the script installs requirements.lock.
    assert re.findall(r"venv\.sh(.*)>&2", steps) == [" "]

    groups = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["dependency-groups"]
    tools = {canonicalize_name(Requirement(tool).name) for tool in groups["dev"]}
    assert {"pytest", "ruff", "mypy"} <= tools & pinned("requirements-dev.lock")
    assert "torch" in pinned("requirements.lock")
    assert tools & pinned("requirements.lock") <= {"psutil"}  # which Ultralytics needs too
