"""Models that write to themselves in `forward`."""

import re
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

from tests.export.making import pictures
from tests.models import tiny
from torchcrate.builder.errors import StepError
from torchcrate.builder.export.cached import export_model, export_module
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.serving import runtimes

SETTINGS = {"image_size": "32x48", "task": "raw", "device": "cpu"}
pytestmark = pytest.mark.usefixtures("private_cache")


class Average:
    def __init__(self):
        self.value = torch.zeros(8)


class Keeper(tiny.Classifier):
    """`step` sees the features. Most changes are too slow to show in the export's few runs."""

    def __init__(self, step):
        super().__init__()
        self.load_state_dict(tiny.classifier().state_dict())
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("peak", torch.tensor(20.0))
        self.plain, self.array, self.helper = torch.zeros(8), np.zeros(8), Average()
        self.calls, self.last, self.history, self.window = 0, None, [], deque(maxlen=2)
        self.table = {"sums": [torch.zeros(8)]}
        self.step = step

    def forward(self, x):
        features = self.features(x)
        self.step(self, features)
        return self.fc(features + self.mean)


def slowly(tensor, features):
    tensor.add_(features.mean(0) * 1e-9)


def calibrate(model, features):
    if model.last is None:
        model.last = features.mean().item()


def blend_with_previous(model, features):
    previous, model.last = model.last, features.mean(0)
    if previous is not None:
        features += previous * 1e-2


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("mean", lambda m, f: slowly(m.mean, f)),
        ("mean", lambda m, f: setattr(m, "mean", m.mean + f.mean(0) * 1e-9)),
        ("fc.bias", lambda m, f: m.fc.bias.data.mul_(1 + 2e-7)),
        ("peak", lambda m, f: m.peak.copy_(torch.maximum(m.peak, f.max()))),
        ("plain", lambda m, f: slowly(m.plain, f)),
        ("array", lambda m, f: np.add(m.array, 1, out=m.array)),
        ("helper.value", lambda m, f: slowly(m.helper.value, f)),
        ("calls", lambda m, f: setattr(m, "calls", m.calls + 1)),
        ("calls", lambda m, f: setattr(m, "calls", (m.calls + 1) % 3)),
        ("history", lambda m, f: m.history.append(f)),
        ("window", lambda m, f: m.window.append(f)),
        ("table['sums']", lambda m, f: slowly(m.table["sums"][0], f)),
        ("last", calibrate),
        ("last", blend_with_previous),
    ],
)
def test_a_model_that_remembers_is_refused_by_name(name, step):
    with pytest.raises(StepError, match=re.escape(f"changes its own state in forward: {name}.")):
        export_module(Keeper(step), ModelSettings(**SETTINGS))


def build_once(model, features):
    if not model.calls:
        model.mean.copy_(torch.arange(8.0))
        model.calls = 1


def build_for_each_shape(model, features):
    features += model.table.setdefault(features.shape[1:].numel(), torch.arange(8.0))


@pytest.mark.parametrize("step", [build_once, build_for_each_shape, lambda m, f: setattr(m, "last", f)])
def test_a_cache_or_a_stored_activation_verifies(step):
    folder = export_module(Keeper(step), ModelSettings(**SETTINGS)).folder
    with torch.no_grad():
        torch.testing.assert_close(
            torch.jit.load(folder.model_file)(pictures(3)), Keeper(step).eval()(pictures(3))
        )


class Shows(tiny.Classifier):
    def __init__(self, in_place):
        super().__init__()
        self.register_buffer("seen", torch.zeros(8))
        self.in_place = in_place

    def forward(self, x):
        features = self.features(x)
        if self.in_place:
            self.seen.copy_(features.mean(0))
        else:
            self.seen = features.mean(0)
        return self.fc(features).softmax(1)


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize(
    "values",
    [{"method": "script"}, {"method": "trace"}, pytest.param({"format": "export"}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_stored_activation_stays_out_of_the_weights(values, in_place):
    model = Shows(in_place)
    folder = export_module(model, ModelSettings(**SETTINGS | {"task": "classification"}, **values)).folder
    saved = runtimes.load(folder, "cpu").module.state_dict()
    torch.testing.assert_close(dict(saved), dict(model.state_dict()), rtol=0, atol=0)


def test_a_lazy_layer_verifies():
    model = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten(), nn.LazyLinear(5))

    assert export_module(model, ModelSettings(**SETTINGS)).report["tensors"] == 4


class Scriptable(tiny.Classifier):
    history: list[float]

    def __init__(self, fault):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
        self.fault, self.calls, self.history, self.last = fault, 0, [], torch.zeros(1)
        self.helper = Average()

    def forward(self, x):
        self.last = self.features(x)
        if self.fault == "mean":
            self.mean.add_(self.last.mean(0) * 1e-9)
        elif self.fault == "calls":
            self.calls += 1
        elif self.fault == "history":
            self.history.append(1.0)
        return self.fc(self.last + self.mean + self.helper.value)


class WithHelper(Scriptable):
    def forward(self, x):
        self.helper.value = self.helper.value + 1e-9
        return self.fc(self.features(x) + self.helper.value)


def from_file(module, path):
    torch.jit.script(module).save(path)
    return torch.jit.load(path)


@pytest.mark.parametrize("name", ["mean", "calls", "history"])
def test_a_torchscript_file_that_remembers_is_refused(tmp_path, name):
    with pytest.raises(StepError, match=f"in forward: {name}\\."):
        export_module(from_file(Scriptable(name), tmp_path / "model.pt"), ModelSettings(**SETTINGS))


def test_a_torchscript_file_that_only_stores_verifies(tmp_path):
    made = export_module(from_file(Scriptable(""), tmp_path / "model.pt"), ModelSettings(**SETTINGS))
    assert made.folder.info.method == "existing"


@pytest.mark.slow
def test_a_helper_whose_class_is_only_in_the_file_is_refused(tmp_path):
    torch.jit.script(WithHelper("")).save(path := tmp_path / "model.pt")
    with pytest.raises(StepError, match=r"in forward: helper\.value\."):
        export_model(ModelSettings(model=str(path), **SETTINGS))
