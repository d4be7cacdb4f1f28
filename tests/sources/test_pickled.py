"""A whole model from `torch.save(model)`."""

import os
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from tests.sources.support import assert_same_weights, identity, loaded, refusal
from tests.support import torchcrate
from torchcrate.builder.sources.user_code import import_source

CODE = """
import pathlib
from torch import nn

pathlib.Path(__file__).with_name("imported").touch()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 4)

    def forward(self, x):
        return self.fc(x.mean((2, 3)))
"""


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield
    sys.modules.pop("pickled_net", None)


def classifier(classes=4):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, classes))


def written(content, folder, **options):
    torch.save(content, folder / "model.pt", **options)
    return folder / "model.pt"


@pytest.fixture
def own_class(tmp_path):
    """A model and its file, beside code that this process has forgotten."""
    (code := tmp_path / "pickled_net.py").write_text(CODE)
    with mock.patch.object(sys, "path", sys.path[:]):
        path = written(model := import_source(code).Net(), tmp_path)
    del sys.modules["pickled_net"]
    (tmp_path / "imported").unlink()
    return model, path


def test_its_class_is_imported_from_beside_it_and_only_with_consent(own_class, tmp_path):
    model, path = own_class
    said = refusal(loaded, path)
    assert "ALLOW_PICKLE=1" in said and "pickled_net.Net" in said
    assert not (tmp_path / "imported").exists()
    batch = torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(loaded(path, allow_pickle=True).module(batch), model(batch))
    assert (tmp_path / "imported").exists()


@pytest.mark.parametrize("code", [None, "class Renamed: ..."])
def test_a_class_that_cannot_be_imported(code, own_class, tmp_path):
    (tmp_path / "pickled_net.py").unlink()
    if code:
        (tmp_path / "pickled_net.py").write_text(code)
    said = refusal(loaded, own_class[1], allow_pickle=True)
    assert "pickled_net.Net" in said and "PYTHONPATH" in said


@pytest.mark.parametrize("options", [{"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}])
def test_other_forms_of_the_file(options, tmp_path):
    model = classifier()
    path = written(nn.DataParallel(model), tmp_path, **options)
    assert_same_weights(loaded(path, allow_pickle=True).module, model.state_dict())


def test_a_model_among_a_trainers_things(tmp_path):
    model, ema = classifier(), classifier()
    content = {"loss": nn.CrossEntropyLoss(), "ema": ema, "model": model, "classes": list("abcd"), "epoch": 3}
    found = loaded(path := written(content, tmp_path), allow_pickle=True)
    assert_same_weights(found.module, model.state_dict())
    assert found.labels == tuple("abcd")
    assert_same_weights(loaded(path, allow_pickle=True, checkpoint_key="ema").module, ema.state_dict())


def test_several_models_are_not_guessed_between(tmp_path):
    models = {"critic": classifier(1), "generator": classifier(5)}
    path = written(models, tmp_path)
    assert "CHECKPOINT_KEY to one of: critic, generator" in refusal(loaded, path, allow_pickle=True)
    found = loaded(path, allow_pickle=True, checkpoint_key="generator", ignore_weights="critic.*")
    assert_same_weights(found.module, models["generator"].state_dict())


def test_weights_alone_need_an_architecture(tmp_path):
    state = classifier().state_dict()
    assert "CHECKPOINT=" in refusal(identity, written(state, tmp_path), allow_pickle=True)
    content = {"state_dict": state, "hyper_parameters": {"backbone": classifier()}}
    assert "CHECKPOINT=" in refusal(loaded, written(content, tmp_path), allow_pickle=True)


@pytest.mark.slow
def test_the_advice_for_a_scripts_own_class_works(tmp_path):
    (script := tmp_path / "train.py").write_text(CODE)
    with mock.patch.object(sys, "path", sys.path[:]), mock.patch.dict(sys.modules):
        sys.modules["__main__"] = module = import_source(script)
        module.Net.__module__ = "__main__"
        path = written(model := module.Net(), tmp_path)
    said = torchcrate("export", "--model", path.name, "--allow-pickle", cwd=tmp_path, status=2).stderr
    assert "MODEL=train.py:Net CHECKPOINT=model.pt ALLOW_PICKLE=1" in " ".join(said.split())
    found = loaded(f"{script}:Net", checkpoint=path, allow_pickle=True)
    assert_same_weights(found.module, model.state_dict())
