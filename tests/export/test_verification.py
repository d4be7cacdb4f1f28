"""The comparison of a saved file with its eager model."""

import pytest
import torch
from torch import nn

from tests.export.making import make, pictures, verdict_of
from tests.models import tiny
from torchcrate.builder.errors import StepError
from torchcrate.builder.export import verify
from torchcrate.serving import runtimes


class Scripted(tiny.Classifier):
    """Goes wrong only once scripted, in the way that `fault` names."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        y = self.fc(self.features(x))
        last = y * 2
        if torch.jit.is_scripting():
            if self.fault == "last leaf":
                last = last * 1.001
            elif self.fault == "row order":
                last = last.flip(0)
            elif self.fault == "single picture" and x.shape[0] == 1:
                last = last + 1
            elif self.fault == "nan":
                last = last * float("nan")
        return y, {"deep": [y, last]}


@pytest.mark.parametrize("fault", ["last leaf", "row order", "single picture", "nan"])
def test_a_file_that_differs_anywhere_is_refused(tmp_path, fault):
    with pytest.raises(StepError, match=r"differs from the eager model.*output_1_deep_1"):
        make(tmp_path, Scripted(fault), "raw", method="script", batch_size=4)


def test_auto_traces_when_the_script_gives_other_answers(tmp_path):
    made = make(tmp_path, Scripted("last leaf"), "raw")
    assert made.folder.info.method == "trace"
    assert "differs" in made.report["methods_failed"]["script"]


@pytest.mark.parametrize("key", ["fc.bias", "norm.num_batches_tracked"])
def test_every_parameter_and_buffer_is_compared(tmp_path, key):
    folder = make(tmp_path, tiny.classifier()).folder
    loaded, other = runtimes.load(folder, "cpu"), tiny.classifier()
    assert verify.compare_tensors(folder, loaded, other) == 8
    other.state_dict()[key].add_(1)
    with pytest.raises(StepError, match=key):
        verify.compare_tensors(folder, loaded, other)


class Then(tiny.Classifier):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x):
        return self.change(self.fc(self.features(x)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y * 0, "do not depend on its input"),
        (lambda y: y * 1e-9 + 1, "do not depend on its input"),
        (lambda y: y / 0, "NaN or infinity"),
        (lambda y: y - y.mean(0) / 2, "changes with the others in its batch"),
        (lambda y: nn.functional.dropout(y, training=True), "is random"),
        (lambda y: y.T, "first dimension is the batch"),
        (lambda y: (y, "cat"), "does not hold real numbers"),
        (lambda y: None, "does not hold real numbers"),
        (lambda y: (), "returns no tensor"),
        (lambda y: y.view(1, 10), r"(?s)shape \[2, 3, 32, 48\].*test_verification.py:\d+"),
    ],
)
def test_a_model_whose_outputs_prove_nothing_is_refused(tmp_path, change, message):
    with pytest.raises(StepError, match=message):
        make(tmp_path, Then(change), "raw", batch_size=2)


def test_a_detector_that_finds_nothing_is_refused(tmp_path):
    class Blind(tiny.Detector):
        def forward(self, x):
            return [{name: value[:0] for name, value in found.items()} for found in super().forward(x)]

    with pytest.raises(StepError, match=r"(?s)finds nothing.*SAMPLE_IMAGE"):
        make(tmp_path, Blind(), "detection")


@pytest.mark.parametrize(
    ("factory", "task", "signature"),
    [
        (tiny.classifier, "classification", {"logits": (-1, 10)}),
        (tiny.segmenter, "segmentation", {"out": (-1, 4, 32, 48)}),
        (tiny.embedder, "raw", {"embedding": (-1, 8), "head": (-1, 10)}),
        (tiny.detector, "detection", {"boxes": (-1, -1, 4), "labels": (-1, -1), "scores": (-1, -1)}),
    ],
)
def test_each_task_has_its_signature_and_passes_its_self_check(tmp_path, factory, task, signature):
    made = make(tmp_path, factory(), task, batch_size=2)
    assert {output.name: output.shape for output in made.folder.info.outputs} == signature
    verdict = verdict_of(made.folder, "auto")
    assert verdict.passed
    assert verdict.prediction.keys() == made.report["prediction"].keys()


@pytest.mark.parametrize("method", ["script", "trace"])
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_a_lower_precision_is_compared_with_fp32(tmp_path, precision, dtype, method):
    made = make(tmp_path, tiny.classifier(), precision=precision, method=method)
    assert 1e-5 < made.report["error"] <= made.report["tolerance"]
    saved = torch.jit.load(made.folder.model_file)
    assert saved.state_dict().keys() == tiny.classifier().state_dict().keys()
    assert saved.fc.weight.dtype == saved(pictures(1)).dtype == saved(pictures(1).to(dtype)).dtype == dtype
    assert verdict_of(made.folder).passed


def test_an_overflow_in_fp16_never_passes(tmp_path):
    model = tiny.classifier()
    model.fc.weight.data *= 1e6
    with pytest.raises(StepError, match=r"(?s)NaN or infinity.*bf16"):
        make(tmp_path, model, precision="fp16")


def test_a_file_is_run_as_the_server_runs_it(tmp_path):
    """As in Ultralytics' nms=True files: unoptimised, the traced product of integers and a float is fp64."""
    from torchvision.ops import nms

    class Suppresses(tiny.Classifier):
        def forward(self, x):
            scores = self.fc(self.features(x))[0]
            boxes = torch.stack([scores, scores, scores + 1, scores + 1], 1)
            keep = nms(boxes + scores.argsort().view(-1, 1) * 0.0125, scores, 0.7)
            return scores[keep[:2]][None].expand(x.shape[0], 2)

    torch.jit.trace(Suppresses().eval(), pictures(1)).save(path := tmp_path / "traced.pt")
    assert make(tmp_path, torch.jit.load(path), "raw", device="cpu").folder.info.method == "existing"
