"""Scripting and tracing: what is accepted, and what is refused with its source line."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import nn

from tests.export.making import line_of, make, pictures, verdict_of
from tests.models import tiny
from torchcrate.builder.errors import StepError


class Unscriptable(tiny.Classifier):
    def forward(self, x, **unused):
        assert x.shape[1] == 3 and x.shape[0] > 0
        torch._assert(x.dim() == 4, f"Expected a batch, got {x.shape}")
        if x.shape[2] > 8 and self.fc.bias.sum().item() != 123:
            x = x * float(x.shape[3]) / 48
        return self.fc(self.features(x)).view(x.shape[0], -1)


def test_a_scripted_file_has_the_models_keys_and_answers(tmp_path):
    made = make(tmp_path, tiny.classifier(), batch_size=3)
    assert (made.folder.info.method, made.folder.info.file) == ("script", "tiny_gpu_32x48_3.pt")
    assert made.folder.info.requires == ("torch",)
    assert made.report["batch_sizes"] == [1, 3]
    saved = torch.jit.load(made.folder.model_file)
    assert list(saved.state_dict()) == list(tiny.classifier().state_dict())
    torch.testing.assert_close(saved(pictures(5)), tiny.classifier()(pictures(5)))


def test_auto_traces_what_it_cannot_script_and_says_why(tmp_path):
    model = Unscriptable()
    made = make(tmp_path, model)
    assert made.folder.info.method == "trace"
    assert "variable number of arguments" in made.report["methods_failed"]["script"]
    [note] = [note for note in made.report["notes"] if "METHOD=trace" in note]
    assert "\n" not in note and "Error" not in note
    saved = torch.jit.load(made.folder.model_file)
    assert list(saved.state_dict()) == list(model.state_dict())
    torch.testing.assert_close(saved(pictures(5)), model(pictures(5)))
    assert made.folder.info.tolerances["cuda"] > 2.5e-3  # a trace fixes TF32 in its convolutions


def test_a_chosen_method_does_not_fall_back(tmp_path):
    with pytest.raises(StepError, match=r"(?s)cannot be scripted.*test_methods.py:\d+.*leave METHOD out"):
        make(tmp_path, Unscriptable(), method="script")


class Branch(tiny.Classifier):
    def forward(self, x):
        if x.mean() > -100:  # branch
            x = x * 2
        return self.fc(self.features(x))


class Item(tiny.Classifier):
    def forward(self, x):
        return self.fc(self.features(x)) + 0 * x.max().item()  # item


class ThroughNumpy(tiny.Classifier):
    def forward(self, x):
        return self.fc(self.features(torch.from_numpy(x.numpy() * 2)))  # numpy


class Count(tiny.Classifier):
    def forward(self, x):
        if x[x > 100].numel() == 0:  # count
            x = x * 2
        return self.fc(self.features(x))


class Length(tiny.Classifier):
    def forward(self, x):
        return self.fc(self.features(x)).reshape(len(x), -1)  # length


class Loop(tiny.Classifier):
    def forward(self, x):
        return torch.cat([self.fc(self.features(picture[None])) for picture in x])  # loop


class LargeBatch(tiny.Classifier):
    def forward(self, x):
        if x.shape[0] > 4:  # large
            x = x * 2
        return self.fc(self.features(x))


class InputsDevice(tiny.Classifier):
    def forward(self, x):
        ramp = torch.arange(10, device=x.device)  # ramp
        return self.fc(self.features(x)) + ramp


@pytest.mark.parametrize(
    ("model", "marker", "what"),
    [
        (Branch, "branch", "branch"),
        (Item, "item", "depends on the picture"),
        (ThroughNumpy, "numpy", "depends on the picture"),
        (Count, "count", "branch"),
        (InputsDevice, "ramp", "device"),
    ],
)
def test_a_trace_that_bakes_something_in_is_refused_with_its_line(tmp_path, model, marker, what):
    with pytest.raises(StepError, match=what) as refusal:
        make(tmp_path, model(), method="trace")
    assert line_of(marker, __file__) in str(refusal.value)


@pytest.mark.parametrize(("model", "marker"), [(Length, "length"), (Loop, "loop"), (LargeBatch, "large")])
def test_a_trace_that_bakes_in_the_batch_size_is_kept_to_it_and_names_the_line(tmp_path, model, marker):
    made = make(tmp_path, model(), method="trace", batch_size=2)
    assert made.folder.info.fixed_batch
    assert any(line_of(marker, __file__) in note for note in made.report["notes"])


@pytest.mark.parametrize("model", [Branch, Length, InputsDevice])
def test_scripting_keeps_what_a_trace_would_bake_in(tmp_path, model):
    assert make(tmp_path, model()).folder.info.method == "script"


class DefaultDevice(tiny.Classifier):
    def forward(self, x):
        if x.mean() > 100:
            return self.fc(self.features(x))
        ones = torch.ones(10)  # ones
        return self.fc(self.features(x)) + ones


class StoredDevice(tiny.Classifier):
    def __init__(self):
        super().__init__()
        self.device = torch.device("cpu")

    def forward(self, x):
        return self.fc(self.features(x.to(self.device)))  # stored


class HarmlessOnCpu(tiny.Classifier):
    def forward(self, x):
        return self.fc(self.features(x[:, [2, 1, 0]]))[:, torch.arange(10)] * torch.tensor(2.0)


@pytest.mark.parametrize(("model", "marker"), [(DefaultDevice, "ones"), (StoredDevice, "stored")])
def test_a_script_that_stays_on_the_cpu_is_refused_for_a_gpu_only(tmp_path, model, marker):
    with pytest.raises(StepError, match="CPU is baked") as refusal:
        make(tmp_path, model(), method="script")
    assert line_of(marker, __file__) in str(refusal.value)
    (tmp_path / "cpu").mkdir()
    assert make(tmp_path / "cpu", model(), device="cpu").folder.info.file == "tiny_cpu_32x48_1.pt"


@pytest.mark.parametrize("method", ["script", "trace"])
def test_scalars_and_indices_may_stay_on_the_cpu(tmp_path, method):
    assert make(tmp_path, HarmlessOnCpu(), method=method).report["portable"] == "it ran on the meta device"


def test_when_every_method_fails_each_gives_its_reason(tmp_path):
    class Hopeless(Branch):
        def forward(self, x, **unused):
            return super().forward(x)

    with pytest.raises(StepError, match=r"(?s)METHOD=script:.*cannot be scripted.*METHOD=trace:.*branch"):
        make(tmp_path, Hopeless(), format="torchscript")


class WithLoss(tiny.Classifier):
    def forward(self, x, return_loss: bool = True, mode: str = "train"):
        logits = self.fc(self.features(x))
        return logits.sum() if return_loss or mode != 'te"st' else logits


@pytest.mark.parametrize("method", ["script", "trace"])
def test_forward_arguments_are_bound_in_the_file(tmp_path, method):
    model, bound = WithLoss(), {"return_loss": False, "mode": 'te"st'}
    saved = torch.jit.load(make(tmp_path, model, forward_args=bound, method=method).folder.model_file)
    assert list(saved.state_dict()) == list(model.state_dict())
    torch.testing.assert_close(saved(pictures(2)), model(pictures(2), **bound))


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


@dataclass
class Record:
    logits: torch.Tensor
    loss: None = None


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (lambda y: OrderedDict(b=y, a=y * 2, nothing=None), ["b", "a"]),
        (lambda y: {"y": y, "more": [y * 2, {"deep": y.argmax(1)}]}, ["y", "more_0", "more_1_deep"]),
        (lambda y: [y, None, y * 2], ["output_0", "output_1"]),
        (lambda y: Pair(y, y * 2), ["output_0", "output_1"]),
        (lambda y: Record(y), ["logits"]),
        (lambda y: y.squeeze(), ["output"]),
    ],
)
def test_a_trace_takes_any_container_of_outputs(tmp_path, pack, names):
    class Packed(tiny.Classifier):
        def forward(self, x):
            return pack(self.fc(self.features(x)))

    folder = make(tmp_path, Packed(), "raw", method="trace").folder
    assert [output.name for output in folder.info.outputs] == names
    assert verdict_of(folder, batch_sizes=[1, 3]).passed


class WithNones(tiny.Classifier):
    neck: nn.Module
    scale: torch.Tensor

    def __init__(self):
        super().__init__()
        self.init_cfg = self.neck = self.scale = None
        self.register_buffer("mask", None)
        self.add_module("aux", None)
        for name in ("in", "pre-trained", "größe"):
            setattr(self, name, None)

    def forward(self, x):
        if self.scale is not None:
            x = x * self.scale
        if self.aux is not None:
            x = self.aux(x)
        return self.fc(self.features(x))


def test_attributes_that_are_none_do_not_break_scripting_or_reloading(tmp_path):
    assert verdict_of(make(tmp_path, WithNones(), method="script").folder).passed


def test_a_model_that_is_torchscript_already_is_verified_as_it_is(tmp_path):
    made = make(tmp_path, torch.jit.trace(tiny.classifier(), pictures(1)))
    assert made.folder.info.method == "existing"
    assert verdict_of(made.folder).passed
