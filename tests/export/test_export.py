"""`export_model` and `export_module`: the worker, the cache and the bytes."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from tests.export.making import verdict_of
from tests.models import tiny
from tests.support import CAT
from torchcrate.builder import worker
from torchcrate.builder.errors import InputError
from torchcrate.builder.export import cached, convert
from torchcrate.builder.export.cached import export_model, export_module
from torchcrate.builder.settings.model import ModelSettings

FACTORY = """
import tiny
print("hello from the factory")

def build():
    return tiny.classifier()
"""
pytestmark = pytest.mark.usefixtures("private_cache")


def project(folder):
    folder.mkdir()
    shutil.copy(tiny.__file__, folder)
    (folder / "net.py").write_text(FACTORY)
    return {"model": f"{folder / 'net.py'}:build", "image_size": 32}


def contents(export):
    return {file.name: file.read_bytes() for file in export.folder.path.iterdir()}


class Started(Exception):
    pass


def forbid_work(monkeypatch):
    def call(*arguments):
        raise Started

    monkeypatch.setattr(worker, "call", call)


@pytest.mark.parametrize("data", [b"", b"not a picture", CAT.read_bytes()[:5000]])
def test_a_sample_that_is_no_picture_is_refused_before_any_work(tmp_path, monkeypatch, data):
    forbid_work(monkeypatch)
    (sample := tmp_path / "sample.png").write_bytes(data)
    with pytest.raises(InputError, match=r"SAMPLE_IMAGE=.*sample.png"):
        export_model(ModelSettings(model="resnet18", sample_image=sample))


def test_the_cache_follows_the_installed_packages(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    keys, egg = {cached._software()}, tmp_path / "old.egg-info"
    for version in "12":
        (tmp_path / f"new-{version}.dist-info").mkdir()
        keys.add(cached._software())
        egg.write_text(f"Name: old\nVersion: {version}\n")
        keys.add(cached._software())
    assert len(keys) == 5 and cached._software() in keys


@pytest.mark.slow
def test_the_cache_follows_content(tmp_path, monkeypatch):
    torch.jit.script(tiny.classifier()).save(file := tmp_path / "mödel.pt")
    values = {"model": str(file), "image_size": 32}
    first = export_model(ModelSettings(**values))
    assert verdict_of(first.folder).passed

    program = (
        "import json, sys\n"
        "from torchcrate.builder.export.cached import ModelSettings, export_model\n"
        "print(export_model(ModelSettings(**json.loads(sys.argv[1]))).folder.path)\n"
        "assert not {'torch', 'numpy', 'PIL'} & set(sys.modules)"
    )
    hit = subprocess.run([sys.executable, "-c", program, json.dumps(values)], capture_output=True, text=True)
    assert (hit.stdout.strip(), hit.stderr) == (str(first.folder.path), "")

    forbid_work(monkeypatch)
    sample = shutil.copy(CAT, tmp_path / "same.jpg")
    assert export_model(ModelSettings(**values, sample_image=sample)) == first
    sample.write_bytes(CAT.read_bytes() + b"\0")
    for change in ({"sample_image": sample}, {"batch_size": 2}, {"name": "other"}, {"mean": 0.5}):
        with pytest.raises(Started):
            export_model(ModelSettings(**values, **change))
    torch.jit.script(tiny.classifier(seed=1)).save(file)
    with pytest.raises(Started):
        export_model(ModelSettings(**values))


@pytest.fixture
def here(workers_here, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)


def bias_of(export):
    return torch.jit.load(export.folder.model_file).fc.bias


@pytest.mark.parametrize(
    "choice",
    ["'best.pt'", "max(glob.glob('run?.pt'))", "os.environ['RUN']"],
    ids=["link", "newest", "variable"],
)
def test_whatever_a_factory_consults_changes_the_export(here, tmp_path, monkeypatch, choice):
    (tmp_path / "chooser.py").write_text(
        "import glob, os, torch\n"
        "from tests.models import tiny\n"
        "def build():\n"
        "    model = tiny.classifier()\n"
        f"    model.load_state_dict(torch.load({choice}))\n"
        "    return model\n"
    )
    settings = ModelSettings(model="chooser.py:build", image_size=32)
    for seed in (1, 2):
        torch.save(tiny.classifier(seed=seed).state_dict(), run := f"run{seed}.pt")
        (tmp_path / "best.pt").unlink(missing_ok=True)
        (tmp_path / "best.pt").symlink_to(run)
        monkeypatch.setenv("RUN", run)
        assert torch.equal(bias_of(export_model(settings)), tiny.classifier(seed=seed).fc.bias)


def test_a_pickle_that_runs_code_is_loaded_again(here, tmp_path):
    class Pointer:
        def __reduce__(self):
            return torch.load, ("elsewhere.pt",)

    torch.jit.script(tiny.classifier()).save("net.pt")
    torch.save(Pointer(), "pointer.pt")
    settings = ModelSettings(model="net.pt", checkpoint="pointer.pt", allow_pickle=True, image_size=32)
    for seed in (1, 2):
        torch.save(tiny.classifier(seed=seed).state_dict(), "elsewhere.pt")
        assert torch.equal(bias_of(export_model(settings)), tiny.classifier(seed=seed).fc.bias)


def test_the_report_is_this_runs_when_the_bytes_are_the_same(monkeypatch):
    first = export_module(tiny.classifier(), ModelSettings(image_size=32))
    write = convert.write_folder
    monkeypatch.setattr(convert, "write_folder", lambda *given: {**write(*given), "notes": ["A new note."]})
    second = export_module(tiny.classifier(), ModelSettings(image_size=32))
    assert second.folder.path == first.folder.path
    assert second.report["notes"] == ["A new note."]


@pytest.mark.slow
def test_an_unchanged_factory_gives_the_same_folder(tmp_path, capfd):
    settings = ModelSettings(**project(tmp_path / "my prøject"))
    first = export_model(settings)
    written = first.folder.model_file.stat().st_mtime_ns
    assert export_model(settings) == first and first.folder.model_file.stat().st_mtime_ns == written
    assert "hello" not in capfd.readouterr().out
    assert not list((tmp_path / "cache" / "models").glob("*.partial"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "values", [{}, {"method": "trace"}, {"format": "export"}, {"format": "onnx", "device": "cpu"}], ids=str
)
def test_another_place_cache_and_thread_count_give_the_same_bytes(tmp_path, monkeypatch, values):
    made = []
    for place in ("1", "2"):
        for name in ("PYTHONHASHSEED", "OMP_NUM_THREADS"):
            monkeypatch.setenv(name, place)
        monkeypatch.setenv("TORCHCRATE_CACHE", str(tmp_path / f"cache {place}"))
        made.append(contents(export_model(ModelSettings(**project(tmp_path / place), **values))))
    assert len(made[0]) == 5
    assert made[0] == made[1]


def test_a_module_in_memory_is_exported_and_left_as_it_was():
    module, random, threads = tiny.classifier().train(), torch.get_rng_state(), torch.get_num_threads()
    made = export_module(module, ModelSettings(name="mine", image_size=32, precision="bf16"))
    assert made.folder.model_file.name == "mine_gpu_32_1.pt"
    assert verdict_of(made.folder).passed
    assert module.training and module.fc.weight.requires_grad and module.fc.weight.dtype == torch.float32
    assert torch.equal(torch.get_rng_state(), random) and torch.get_num_threads() == threads
    retrained = export_module(
        tiny.classifier(seed=1), ModelSettings(name="mine", image_size=32, precision="bf16")
    )
    assert retrained.folder.path != made.folder.path
