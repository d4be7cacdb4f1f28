"""What the import rules cannot say about the seams."""

import ast
import subprocess
import sys

import pytest

from tests.support import REPOSITORY
from torchcrate.builder import sources
from torchcrate.builder.export import formats
from torchcrate.serving import runtimes, tasks

SEAMS = {
    "task": (set(tasks.TASKS), "serving/tasks"),
    "format": (set(formats.FORMATS), "builder/export/formats"),
    "runtime": (set(runtimes.RUNTIMES), "serving/runtimes"),
}


def source_files(outside):
    files = (file for part in ("builder", "serving") for file in (REPOSITORY / part).rglob("*.py"))
    return [file for file in files if not file.is_relative_to(REPOSITORY / outside)]


def branches(code, kind, names):
    """The lines that compare something called `task`, say, with a task's name, or look it up by one."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Match):
            parts = [node.subject, *(case.pattern for case in node.cases)]
        else:
            parts = [node] if isinstance(node, ast.Compare | ast.Subscript) else []
        inner = [each for part in parts for each in ast.walk(part)]
        words = {getattr(each, "attr", None) or getattr(each, "id", None) for each in inner}
        if kind in words and any(isinstance(each, ast.Constant) and each.value in names for each in inner):
            yield node.lineno


def test_the_search_finds_a_branch():
    code = 'a = info.task == "raw"\nb = task in ("raw", "x")\nc = {"raw": 1}[task]\nd = mode == "raw"'
    assert sorted(branches(code, "task", {"raw"})) == [1, 2, 3]


@pytest.mark.parametrize("kind", SEAMS)
def test_nothing_outside_a_seam_branches_on_its_members_names(kind):
    names, folder = SEAMS[kind]
    found = [
        f"{file.relative_to(REPOSITORY)}:{line}"
        for file in source_files(outside=folder)
        for line in branches(file.read_text(), kind, names)
    ]
    assert found == []


def test_nothing_outside_the_sources_names_a_sources_class():
    for file in source_files(outside="builder/sources"):
        imports = [n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.ImportFrom)]
        assert not {f"{n.module}:{alias.name}" for n in imports for alias in n.names} & {*sources.SOURCES}, (
            file
        )


def test_every_format_has_a_runtime():
    assert set(formats.FORMATS) == set(runtimes.formats())


def test_the_descriptors_import_no_model_library():
    entries = [
        *sources.SOURCES,
        *tasks.TASKS.values(),
        *formats.FORMATS.values(),
        *runtimes.RUNTIMES.values(),
    ]
    code = "import pkgutil, sys; [*map(pkgutil.resolve_name, sys.argv[1:])]; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code, *entries], text=True).split()
    assert not {"torch", "onnxruntime", "openvino", "timm", "transformers", "ultralytics"} & set(imported)
