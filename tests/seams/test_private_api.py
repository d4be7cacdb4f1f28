"""Libraries' private names stay in the modules made for them, and still do what those modules say."""

import ast
import io
import re
import subprocess
import sys
import tomllib
import warnings
import zipfile
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement
from torch import nn

from tests.support import REPOSITORY
from torchcrate.builder import private_api
from torchcrate.serving.runtimes.pytorch import private_api as serving_api

HOMES = (
    "builder/private_api.py",
    "serving/runtimes/pytorch/private_api.py",
    "serving/server/http/uvicorn_server.py",
)
DOCUMENTED = {"_exit", "_current_frames", "_asdict", "_replace", "_fields"}  # by Python's own manual


def private_names(code):
    """The names with one leading underscore that `code` takes from elsewhere."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                defined.add(name)
            case ast.Subscript(ast.Call(args=[ast.Name("self")]), ast.Constant(name)):
                defined.add(name)
            case ast.Attribute(attr=name) | ast.alias(name) | ast.ImportFrom(str(name)):
                used.update(name.split("."))
            case ast.Call(ast.Name("getattr" | "setattr" | "hasattr"), [_, ast.Constant(name), *_]):
                used.add(name)
            case ast.Subscript(ast.Call(ast.Name("vars")), ast.Constant(name)):
                used.add(name)
            case ast.Constant(str(text)):
                used.update(re.findall(r"\baten::(\w+)", text))
    return {name for name in used - defined - DOCUMENTED if re.match("_[^_]", name)}


def test_the_search_finds_each_way_to_reach_a_private_name():
    code = """
import torch._a
from torch._b import _c
torch._d.e, getattr(x, "_f", None), vars(x)["_g"], "aten::_h", self._inherited
x._i = self._own = self._own.__class__
"""
    assert private_names(code) == {"_a", "_b", "_c", "_d", "_f", "_g", "_h", "_i", "_inherited"}


def test_no_other_module_uses_a_private_name():
    parts = ("builder", "serving", "preprocessing")
    files = {str(f.relative_to(REPOSITORY)): f for part in parts for f in (REPOSITORY / part).rglob("*.py")}
    found = {name: private_names(file.read_text()) for name, file in files.items() if name not in HOMES}
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize("package", ["torch", "torchvision", "uvicorn"])
def test_their_libraries_are_bounded_at_the_tested_release(package):
    listed = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    allowed = next(each for each in map(Requirement, listed) if each.name == package).specifier
    assert metadata.version(package) in allowed
    assert "<" in {bound.operator for bound in allowed}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 7
        self.layer = nn.Conv2d(3, 1, 1)

    def forward(self, x):
        return self.layer(x)


def test_a_module_keeps_its_members_in_the_registries():
    module = nn.Module()
    module.register_parameter("weight", None)
    module.register_buffer("table", None, persistent=False)
    module.register_module("child", None)
    assert [list(vars(module)[name]) for name in private_api.REGISTRIES] == [["weight"], ["table"], ["child"]]
    assert vars(module)[private_api.UNSAVED_BUFFERS] == {"table"}


@pytest.mark.slow
def test_a_compiled_model_holds_the_original():
    original = nn.Linear(1, 1)
    compiled = torch.compile(original, backend="eager")
    assert getattr(compiled, private_api.COMPILED_MODEL) is original
    assert f"{private_api.COMPILED_MODEL}.weight" in compiled.state_dict()


def test_a_state_dict_holds_its_modules_versions():
    assert getattr(nn.BatchNorm2d(1).state_dict(), private_api.STATE_VERSIONS) == {"": {"version": 2}}


@pytest.mark.slow
def test_lightning_has_its_switch_for_scripting():
    module = pytest.importorskip("lightning").LightningModule()
    with pytest.raises(RuntimeError, match="not attached"):
        module.trainer  # noqa: B018
    setattr(module, private_api.LIGHTNING_IS_SCRIPTING, True)
    assert module.trainer is None


@pytest.mark.slow
def test_a_detector_has_its_switch_for_the_warning():
    from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

    assert getattr(GeneralizedRCNN(None, None, None, None), private_api.DETECTOR_HAS_WARNED) is False


@pytest.mark.slow
@pytest.mark.parametrize("name", ["inception_v3", "googlenet"])
def test_an_inception_gives_its_own_logits_alone(name):
    from torchvision.models import get_model

    model = get_model(name, aux_logits=False, transform_input=True, init_weights=False).eval()
    pictures = torch.rand(1, 3, 96, 96)
    assert torch.equal(private_api.MainOutputOnly.forward(model, pictures), model(pictures))


def test_the_dispatch_mode_sees_the_named_operators():
    seen = []

    class Watch(private_api.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Watch():
        torch.ones(2, 3).t().reshape(6).double()[0].item()
    assert private_api.UNSAFE_VIEW in seen
    assert {private_api.TO_COPY, private_api.ITEM} <= {operator.name() for operator in seen}


def test_a_trace_holds_the_named_convolution_and_its_arguments():
    with warnings.catch_warnings(action="ignore"):
        graph = torch.jit.trace(nn.Conv2d(3, 1, 1), torch.ones(1, 3, 2, 2)).inlined_graph
    schema = private_api.parse_schema(graph.findNode(private_api.TRACED_CONVOLUTION).schema())
    assert schema.arguments[-1].name == "allow_tf32"


def test_the_metadata_assertion_ties_a_tensor_to_a_dtype():
    with pytest.raises(RuntimeError, match="dtype"):
        private_api.ASSERT_METADATA(torch.ones(1), dtype=torch.float16)


def test_the_archive_writer_aligns_its_records():
    writer = private_api.ArchiveWriter(file := io.BytesIO())
    writer.write_record("data/0", b"weights", 7)
    writer.write_end_of_file()
    assert zipfile.ZipFile(file).read("archive/data/0") == b"weights"
    assert file.getvalue().index(b"weights") % 64 == 0


def test_an_annotation_becomes_a_type_without_its_source():
    found = torch.jit.annotations.ann_to_type(int | None, private_api.no_source_range())
    assert str(found) == "Optional[int]"


def test_a_write_is_counted_though_it_changes_nothing():
    tensor = torch.ones(1)
    before = private_api.write_count(tensor)
    assert private_api.write_count(tensor.mul_(1)) == before + 1


def test_a_loaded_script_shows_its_type_and_attributes():
    with warnings.catch_warnings(action="ignore"):
        loaded = torch.jit.load(io.BytesIO(torch.jit.script(Counter()).save_to_buffer()))
    assert private_api.script_type(loaded).qualified_name().endswith(".Counter")
    assert dict(private_api.script_attributes(loaded))["calls"] == 7
    assert [str(graph) for graph in private_api.method_graphs(loaded)] == [str(loaded.graph)]


def test_a_module_keeps_its_hooks_in_their_registries():
    module = nn.Identity()
    module.register_forward_hook(print)
    module.register_forward_pre_hook(repr)
    assert [list(vars(module)[name].values()) for name in private_api.HOOKS] == [[print], [repr]]


@pytest.mark.slow
def test_an_exported_files_type_numbers():
    assert [private_api.exported_dtype(code) for code in (5, 7)] == [torch.int64, torch.float32]


def test_the_fusers_are_switched_and_restored():
    def allowed():
        return torch._C._jit_can_fuse_on_cpu(), torch._C._jit_can_fuse_on_gpu()

    on_cpu, on_gpu = allowed()
    with serving_api.fusers_restored():
        serving_api.allow_fusers(not on_cpu, not on_gpu)
        assert allowed() == (not on_cpu, not on_gpu)
    assert allowed() == (on_cpu, on_gpu)


@pytest.mark.slow
def test_torchvisions_operators_load_without_its_package():
    code = f"""
import sys, torch, {serving_api.__name__} as api
api.load_torchvision_operators()
kept = torch.ops.torchvision.nms(torch.tensor([[0., 0, 1, 1]]), torch.ones(1), 0.5)
print(kept, "torchvision" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "tensor([0]) False\n"
