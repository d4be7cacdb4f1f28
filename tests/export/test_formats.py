"""torch.export and ONNX, and what every format promises."""

import sys

import pytest
import torch

from tests.export.making import line_of, make, pictures, run_with_only_required_packages, verdict_of
from tests.models import tiny
from tests.support import REPOSITORY
from torchcrate.builder.errors import InputError
from torchcrate.builder.export import formats
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.serving import runtimes
from torchcrate.serving.checks import selfcheck
from torchcrate.serving.errors import FolderError

SETTINGS = {"torchscript": {}, "export": {"format": "export"}, "onnx": {"format": "onnx", "device": "cpu"}}


def test_each_format_has_both_sides():
    assert set(runtimes.formats()) == set(SETTINGS)
    assert {formats.named(name).suffix for name in runtimes.formats()} == {".pt", ".pt2", ".onnx"}


@pytest.mark.parametrize(
    ("values", "works"),
    [
        ({"format": "onnx", "precision": "fp16"}, "PRECISION=fp32"),
        ({"format": "onnx", "device": "cpu", "precision": "bf16"}, "PRECISION=fp32"),
        ({"precision": "fp16", "device": "cpu"}, "PRECISION=fp16 with DEVICE=gpu"),
        ({"format": "export", "method": "trace"}, "FORMAT=torchscript"),
    ],
)
def test_an_impossible_combination_names_one_that_works(values, works):
    with pytest.raises(InputError) as refusal:
        formats.check(ModelSettings(**values))
    assert works in refusal.value.remedy


@pytest.fixture(scope="module", params=SETTINGS)
def made(request, tmp_path_factory):
    return make(tmp_path_factory.mktemp(request.param), tiny.embedder(), "raw", **SETTINGS[request.param])


@pytest.mark.slow
def test_a_file_for_one_picture_takes_any_batch(made):
    rows = runtimes.load(made.folder, "cpu").run(pictures(5).numpy())
    expected = tiny.embedder()(pictures(5))
    for name in ("embedding", "head"):
        torch.testing.assert_close(torch.stack([torch.tensor(row[name]) for row in rows]), expected[name])
    assert made.report["tensors"] >= 7


@pytest.mark.slow
def test_each_speed_up_passes(made):
    model = runtimes.load(made.folder, "cpu")
    for speed_up in model.speed_ups():
        model = speed_up.apply(model)
    assert selfcheck.check(model, made.folder, batch_sizes=[1, 2]).passed


@pytest.mark.slow
def test_a_folder_holds_no_path(made):
    for file in made.folder.path.iterdir():
        for path in (REPOSITORY, sys.prefix, made.folder.path.parent.name):
            assert str(path).encode() not in file.read_bytes(), file.name


@pytest.mark.slow
def test_a_file_runs_with_only_the_packages_that_it_requires(made):
    assert run_with_only_required_packages(made.folder)


@pytest.mark.slow
def test_a_truncated_file_is_named(made, tmp_path):
    (tmp_path / made.folder.info.file).write_bytes(made.folder.model_file.read_bytes()[:1500])
    with pytest.raises(FolderError, match="damaged"):
        runtimes.load(type(made.folder)(tmp_path, made.folder.info), "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_pt2_file_keeps_the_keys_and_moves_its_devices(tmp_path, precision):
    class Ramp(tiny.Classifier):
        def forward(self, x):
            return self.fc(self.features(x)) + torch.arange(10) / 100

    model = Ramp()
    folder = make(tmp_path, model, format="export", precision=precision).folder
    assert folder.info.file == "tiny_gpu_32x48_1.pt2"
    assert torch.export.load(folder.model_file).state_dict.keys() == model.state_dict().keys()
    assert verdict_of(folder).passed


class Flattens(tiny.Classifier):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        y = self.conv(x).contiguous()
        if self.how == "view":
            return y.view(y.shape[0], -1)
        return y.as_strided((y.shape[0], 192), (192, 1))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["view", "as_strided"])
@pytest.mark.parametrize("values", [{"format": "export"}, {"method": "trace"}], ids=str)
def test_a_file_takes_the_other_strides_of_another_device(tmp_path, values, how):
    """Channels-last stands in for a GPU kernel whose output is laid out differently."""
    model = Flattens(how)
    saved = runtimes.load(make(tmp_path, model, "raw", **values).folder, "cpu").module
    images = pictures(2).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(saved(images), model(images))


class Branch(tiny.Classifier):
    def forward(self, x):
        if x.mean() > 0:  # branch
            x = x * 2
        return self.fc(self.features(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["export", "onnx"])
def test_a_model_that_a_format_cannot_express_is_sent_to_torchscript(tmp_path, name):
    with pytest.raises(InputError, match=r"Use FORMAT=torchscript") as refusal:
        make(tmp_path, Branch(), **SETTINGS[name])
    assert line_of("branch", __file__) in str(refusal.value)


@pytest.mark.slow
def test_onnx_refuses_a_list_with_an_item_for_each_picture(tmp_path):
    with pytest.raises(InputError, match="separate tensors for each picture"):
        make(tmp_path, tiny.detector(), "detection", batch_size=2, **SETTINGS["onnx"])


@pytest.mark.slow
def test_onnx_names_its_ends_also_when_an_output_comes_twice(tmp_path):
    class Twice(tiny.Classifier):
        def forward(self, x):
            y = self.fc(self.features(x))
            return {"relu": y, "mean": y}

    folder = make(tmp_path, Twice(), "raw", **SETTINGS["onnx"]).folder
    session = runtimes.load(folder, "cpu").session
    ends = [(end.name, end.shape) for end in (*session.get_inputs(), *session.get_outputs())]
    assert ends == [("input", ["batch", 3, 32, 48]), ("relu", ["batch", 10]), ("mean", ["batch", 10])]
