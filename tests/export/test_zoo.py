"""Real architectures: one small model for each task, and the pretrained ResNets."""

import pytest
import torch

from tests.export.making import run_with_only_required_packages, verdict_of
from tests.support import CAT, REFERENCE, REPOSITORY
from torchcrate.builder.errors import InputError
from torchcrate.builder.export import convert
from torchcrate.builder.export.cached import export_model
from torchcrate.builder.export.types import Sample
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources.from_torchvision import zoo
from torchcrate.serving import runtimes
from torchcrate.serving.checks import selfcheck
from torchcrate.serving.folder import ModelFolder

pytestmark = pytest.mark.slow

DETECTOR = "ssdlite320_mobilenet_v3_large"


def random_model(tmp_path, name, **values):
    settings = ModelSettings(model=name, weights="none", **values)
    convert.from_settings(settings, {}, name, Sample(CAT.read_bytes(), ".png"), tmp_path / name)
    return ModelFolder.open(tmp_path / name)


@pytest.mark.parametrize(("name", "output"), [("googlenet", "logits"), ("lraspp_mobilenet_v3_large", "out")])
def test_a_classifier_and_a_segmenter_need_no_torchvision(tmp_path, name, output):
    folder = random_model(tmp_path, name, image_size="64x96", batch_size=2)
    assert (folder.info.method, folder.info.requires) == ("script", ("torch",))
    assert [spec.name for spec in folder.info.outputs] == [output]
    assert verdict_of(folder).passed


def test_a_detector_takes_a_plain_batch_under_its_own_keys(tmp_path):
    import torchvision

    folder = random_model(tmp_path, DETECTOR)
    assert (folder.info.method, folder.info.requires) == ("script", ("torch", "torchvision"))
    saved = torch.jit.load(folder.model_file)
    original = torchvision.models.get_model(DETECTOR, weights=None, weights_backbone=None)
    assert saved.state_dict().keys() == original.state_dict().keys()
    assert [sorted(found) for found in saved(torch.rand(2, 3, 320, 320))] == [
        ["boxes", "labels", "scores"]
    ] * 2
    assert run_with_only_required_packages(folder)


@pytest.mark.parametrize(
    ("values", "works"),
    [({"format": "export"}, "FORMAT=torchscript"), ({"precision": "fp16"}, "PRECISION=fp32")],
)
def test_a_detector_is_sent_to_what_works(tmp_path, values, works):
    few = {"rpn_post_nms_top_n_test": 10}
    with pytest.raises(InputError, match=f"Use {works}"):
        random_model(tmp_path, "fasterrcnn_mobilenet_v3_large_fpn", image_size=64, model_args=few, **values)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_outputs_alone_catch_one_convolution_scaled_by_five_percent(name):
    export = export_model(ModelSettings(model=name))
    if name == "resnet50":
        scores = {found["label"]: found["score"] for found in export.report["prediction"]["predictions"][:3]}
        assert scores == pytest.approx(REFERENCE, abs=0.005)
    model = runtimes.load(export.folder, "cpu")
    assert selfcheck.check(model, export.folder, runs=1).passed
    weights = [weight for weight in model.module.parameters() if weight.dim() == 4]
    for weight in weights if name == "resnet18" else weights[::4]:
        before = weight.clone()
        weight.data *= 1.05
        assert selfcheck.check(model, export.folder, runs=1).error > export.folder.info.tolerances["cuda"]
        weight.data = before


def test_the_table_in_the_docs_covers_the_zoo():
    table = (REPOSITORY / "docs" / "zoo.md").read_text()
    assert [name for name in zoo.MODELS if f"| `{name}` |" not in table] == []
