import os
import py_compile
import sys
import textwrap
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torchvision import models

from tests.models import tiny
from tests.sources.support import TINY, assert_same_weights, cat_for, loaded, notes, refusal
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources.loading import from_module


@pytest.fixture
def write(tmp_path, monkeypatch):
    (folder := tmp_path / "my prøject").mkdir()
    monkeypatch.chdir(folder)

    def write(name, code):
        (path := folder / name).parent.mkdir(exist_ok=True)
        header = "import torch\nfrom torch import nn\n" if name.endswith(".py") else ""
        path.write_text(header + textwrap.dedent(code))
        return path

    return write


POOLED = "nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, {}))"


@pytest.mark.parametrize("model", ["nets/birds.py:build", "nets.birds:build", "alone.py:build"])
def test_stale_bytecode_does_not_hide_an_edit(write, model):
    code = f"from nets.widths import EXTRA\ndef build(): return {POOLED.format('EXTRA + 1')}"
    write("nets/__init__.py", "")
    for path in (write("nets/widths.py", "EXTRA = 1"), write("nets/birds.py", code), write("alone.py", code)):
        py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
        before = path.stat()
        path.write_text(path.read_text().replace("EXTRA = 1", "EXTRA = 3").replace("+ 1", "+ 6"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # an edit within the same second
    try:
        assert loaded(model).module[2].out_features == 9
    finally:
        for name in ("nets", "nets.widths", "nets.birds", "alone"):
            sys.modules.pop(name, None)


def test_a_factory_leaves_no_bytecode(write):
    path = write("net.py", f"from beside_net import WIDTH\ndef build(): return {POOLED.format('WIDTH')}")
    write("beside_net.py", "WIDTH = 4")
    assert loaded(f"{path}:build").module[2].out_features == 4
    assert not path.with_name("__pycache__").exists()


@pytest.mark.parametrize("name", ["types.py", "2 nets-v1.py"])
def test_awkward_file_names(write, name):
    assert loaded(f"{write(name, 'model = ' + POOLED.format(2))}:model").task == "classification"


@pytest.mark.parametrize(
    ("code", "settings", "kind", "words"),
    [
        ("def build(:", {}, InputError, "line 3"),
        ("def built(): pass", {}, InputError, "Did you mean built?"),
        ("build = 3", {}, InputError, "not a factory"),
        ("def build(): return {}", {}, InputError, "returned a dict"),
        ("def build(width): pass", {}, InputError, "'width'"),
        ("def build(): pass", {"model_args": {"depth": 1}}, InputError, "'depth'"),
        ("import not_installed", {}, InputError, "No module named 'not_installed'"),
        ("def build():\n    1 / 0", {}, StepError, "net.py:4"),
        ("raise SystemExit(0)", {}, StepError, "SystemExit"),
        ("def build(): return nn.Conv2d(1, 2, 3)", {}, InputError, "CHANNELS=grey"),
        (
            "def build(): return nn.Sequential(nn.Flatten(), nn.Linear(3072, 2))",
            {},
            InputError,
            "IMAGE_SIZE=32,",
        ),
        ("def build(): return nn.Flatten()", {"task": "detection"}, InputError, "boxes, labels and scores"),
        ("def build(): return nn.Flatten()", {"forward_args": {"mode": 1}}, InputError, "'mode'"),
    ],
)
def test_faults_in_a_factory(write, code, settings, kind, words):
    assert words in refusal(loaded, f"{write('net.py', code)}:build", kind=kind, **settings)


def test_constant_arguments_for_forward(write):
    path = write(
        "net.py",
        """
        class Net(nn.Linear):
            def forward(self, img, return_loss):
                assert not return_loss
                return super().forward(img.mean((2, 3)))
        """,
    )
    arguments = {"model_args": '{"in_features": 3, "out_features": 5}'}
    assert "FORWARD_ARGS" in refusal(loaded, f"{path}:Net", **arguments)
    model = loaded(f"{path}:Net", forward_args='{"return_loss": false}', **arguments)
    assert model.forward_args == {"return_loss": False}


@pytest.mark.parametrize(
    ("factory", "task", "fit"),
    [
        ("classifier", "classification", "crop"),
        ("embedder", "raw", "crop"),
        ("segmenter", "segmentation", "stretch"),
        ("detector", "detection", "pad"),
    ],
)
def test_the_task_is_read_from_the_outputs(factory, task, fit):
    model = loaded(f"{TINY}:{factory}", image_size=32)
    assert (model.task, model.recipe.fit, model.labels) == (task, fit, None)


class Normalised(nn.Module):
    def forward(self, x):
        return nn.functional.normalize(x)


def pooled(*layers):
    return nn.Sequential(nn.Conv2d(3, 6, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *layers)


@pytest.mark.parametrize(
    ("module", "task"),
    [
        (pooled(nn.Linear(6, 5)), "classification"),
        (pooled(nn.Linear(6, 5), nn.Softmax(1)), "classification"),
        (pooled(), "raw"),
        (pooled(nn.Linear(6, 128)), "raw"),
        (pooled(nn.Linear(6, 5), Normalised()), "raw"),
        (nn.Conv2d(3, 3, 1), "raw"),
        (nn.Conv2d(3, 8, 2, 2), "raw"),
    ],
)
def test_scores_are_told_from_embeddings(module, task):
    model = from_module(module, ModelSettings(image_size=8))
    assert model.task == task and "TASK=" in notes(model)


def test_scores_are_found_in_a_dataclass():
    @dataclass
    class Output:
        loss: None
        logits: torch.Tensor

    class Packed(nn.Module):
        def forward(self, x):
            return Output(None, x)

    assert from_module(pooled(Packed()), ModelSettings(image_size=8)).task == "classification"


def test_labels_or_task_settle_it(tmp_path):
    (labels := tmp_path / "labels.txt").write_text("\n".join("abcdef"))
    assert from_module(pooled(), ModelSettings(labels=labels)).task == "classification"
    assert from_module(pooled(nn.Linear(6, 5)), ModelSettings(task="raw")).task == "raw"
    assert "not read as classes" in refusal(from_module, pooled(), ModelSettings(task="raw", labels=labels))


def test_a_module_from_a_training_script_is_left_as_it_was():
    module = tiny.classifier().double().train()
    module.last = module(torch.ones(2, 3, 16, 16).double())
    module.last.sum().backward()
    model = from_module(nn.DataParallel(module), ModelSettings())
    assert module.training and module.fc.weight.grad is not None and module.fc.weight.dtype == torch.float64
    assert not model.module.training and not model.module.fc.weight.requires_grad
    assert_same_weights(model.module, module.float().state_dict())


def test_a_factory_is_seeded_and_keeps_its_weights(write):
    path = write("net.py", f"def build(): return {POOLED.format(4)}")
    assert loaded(f"{path}:build").weights == loaded(f"{path}:build").weights
    assert_same_weights(loaded(f"{TINY}:classifier", weights="none").module, tiny.classifier().state_dict())


def test_a_zeroed_head_is_filled_only_for_random_weights(write):
    path = write("net.py", f"model = {POOLED.format(4)}\nnn.init.zeros_(model[2].weight)")
    assert not loaded(f"{path}:model").module[2].weight.any()
    assert loaded(f"{path}:model", weights="none").module[2].weight.all()


def test_a_torchscript_file(tmp_path):
    torch.jit.script(tiny.classifier().train()).save(path := tmp_path / "mödel.bin")
    model = loaded(path)
    assert model.task == "classification" and "recipe is assumed" in notes(model)
    torch.testing.assert_close(model.module(cat_for(model)), tiny.classifier()(cat_for(model)))
    torch.save(tiny.classifier().state_dict(), path)
    assert "CHECKPOINT=" in refusal(loaded, path)


def test_a_frozen_torchscript_file(tmp_path):
    torch.jit.freeze(torch.jit.script(tiny.classifier())).save(path := tmp_path / "frozen.pt")
    assert loaded(path).task == "classification"


@pytest.mark.slow
def test_a_scripted_torchvision_detector(tmp_path):
    detector = models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, min_size=64)
    torch.jit.script(detector).save(path := tmp_path / "detector.pt")
    model = loaded(path)
    assert (model.task, model.takes_list) == ("detection", True)
    assert (model.recipe.size, model.recipe.mean) == ((64, 64), (0, 0, 0))
