"""The proof against a model's own library. A wrong `Loaded` stands for a source that misread the model."""

import copy
import io
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from tests.support import CAT
from torchcrate.builder.cli.provenance import describe_provenance
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.export import convert
from torchcrate.builder.export.types import Sample
from torchcrate.builder.image.metadata import MODEL_LABEL, ModelFacts
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import loading, recipes
from torchcrate.preprocessing.pipeline import prepare
from torchcrate.serving.folder import ModelFolder

TINY = {"model": "timm:test_resnet", "weights": "none"}
CHECKED = {"recipe": "checked", "task": "checked", "labels": "checked"}


def written(path, loaded, settings, sample=None):
    report = convert.write_folder(
        loaded, settings, "tiny", Sample(sample or CAT.read_bytes(), ".png"), path / "out"
    )
    return ModelFolder.open(path / "out"), report


def export(path, **values):
    settings = ModelSettings(**values)
    return written(path, loading.load(settings, {}), settings)


def export_module(path, module, sample=None, **values):
    settings = ModelSettings(**values)
    return written(path, loading.from_module(module, settings), settings, sample)


def small_net(channels=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 14 * 14, 5)).eval()


@pytest.fixture(scope="module")
def right():
    return loading.load(ModelSettings(**TINY), {})


def test_a_right_model_is_checked_and_its_image_says_so(tmp_path, right):
    folder, report = written(tmp_path, right, ModelSettings(**TINY))
    assert report["provenance"] == folder.info.provenance == CHECKED
    assert (report["library"]["pictures"], report["library"]["not_compared"]) == (3, {})
    facts = ModelFacts.from_labels({MODEL_LABEL: ModelFacts.of(folder).to_label()}, "image")
    words = describe_provenance(facts.provenance, facts.library)
    assert words.startswith("recipe, task and labels checked against timm 1.")

    older = {k: v for k, v in json.loads(facts.to_label()).items() if k not in ("provenance", "library")}
    facts = ModelFacts.from_labels({MODEL_LABEL: json.dumps(older)}, "image")
    assert describe_provenance(facts.provenance, facts.library).startswith("not recorded")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mean": (0.485, 0.456, 0.406)}, "MEAN"),
        ({"channels": "bgr"}, "CHANNELS"),
        ({"fit": "stretch"}, "size, crop"),
        ({"interpolation": "bicubic"}, "resize filter"),
    ],
)
def test_a_wrong_recipe_fails_in_the_preprocessing(tmp_path, right, change, cause):
    wrong = replace(right, recipe=replace(right.recipe, **change))
    with pytest.raises(StepError, match=f"The preprocessing differs from that of timm.*as after.*{cause}"):
        written(tmp_path, wrong, ModelSettings(**TINY))


def test_a_wrong_activation_fails_in_the_postprocessing(tmp_path, right):
    with pytest.raises(StepError, match=r"The postprocessing differs.*another activation"):
        written(tmp_path, replace(right, task="multilabel"), ModelSettings(**TINY))


def test_a_wrong_label_order_fails_in_the_labels(tmp_path, right):
    with pytest.raises(StepError, match=r"The labels differ.*their order"):
        written(tmp_path, replace(right, labels=tuple(sorted(right.labels))), ModelSettings(**TINY))


def test_other_weights_fail_in_the_model(tmp_path, right):
    other = copy.deepcopy(right.module)
    other.conv1[0].weight.mul_(-1)
    with pytest.raises(StepError, match="The model differs"):
        written(tmp_path, replace(right, module=other), ModelSettings(**TINY))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "given", "stage"),
    [
        ({"mean": 0.1}, {"recipe": "given"}, "preprocessing"),
        ({"task": "multilabel"}, {"task": "given", "labels": "assumed"}, "postprocessing"),
    ],
)
def test_a_stage_that_the_user_changed_is_reported_as_not_compared(tmp_path, values, given, stage):
    folder, report = export(tmp_path, **TINY, **values)
    assert folder.info.provenance == CHECKED | given
    assert next(iter(values)).upper() in report["library"]["not_compared"][stage]
    assert "model" in report["library"]["compared"]
    assert any(note.startswith("Not compared with timm") and stage in note for note in report["notes"])


@pytest.mark.slow
def test_a_size_goes_to_both_sides_and_the_library_stays_in_fp32(tmp_path):
    folder, _ = export(tmp_path, model="squeezenet1_1", weights="none", image_size=64, precision="fp16")
    assert folder.info.provenance == CHECKED and folder.info.library.startswith("torchvision")


@pytest.mark.slow
def test_agreeing_with_the_architecture_does_not_check_a_checkpoint(tmp_path, right):
    torch.save(right.module.state_dict(), tmp_path / "trained.pt")
    folder, report = export(tmp_path, model=TINY["model"], checkpoint=tmp_path / "trained.pt")
    assert set(folder.info.provenance.values()) == {"assumed"} and not report["library"]["not_compared"]


@pytest.mark.slow
def test_what_a_checkpoint_states_is_given_and_not_checked(tmp_path, right):
    names = [f"kind {index}" for index in range(1000)]
    saved = {
        "model": right.module.state_dict(),
        "classes": names,
        "pretrained_cfg": right.module.pretrained_cfg,
    }
    torch.save(saved, tmp_path / "trained.pt")
    folder, report = export(tmp_path, model=TINY["model"], checkpoint=tmp_path / "trained.pt")
    assert folder.info.provenance == {"recipe": "given", "task": "assumed", "labels": "given"}
    assert list(report["library"]["not_compared"]) == ["labels"]


@pytest.mark.slow
def test_a_fixed_size_is_not_called_checked_against_a_varying_one(tmp_path):
    folder, report = export(tmp_path, model="lraspp_mobilenet_v3_large", weights="none", image_size=64)
    assert folder.info.provenance == CHECKED | {"recipe": "given"}
    assert list(report["library"]["not_compared"]) == ["resizing"]


def test_a_crop_larger_than_the_picture_gets_timms_border():
    import timm

    config = timm.get_pretrained_cfg("volo_d4_448.sail_in1k").to_dict()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    ours = prepare(CAT.read_bytes(), recipes.from_timm(config)).array
    np.testing.assert_allclose(ours, transform(Image.open(CAT).convert("RGB")), atol=1e-5)


def test_without_a_library_a_guess_is_assumed(tmp_path):
    folder, report = export_module(tmp_path, small_net(), image_size=16)
    assert (folder.info.task, report["library"]) == ("classification", None)
    assert describe_provenance(folder.info.provenance, None) == "recipe and task assumed"


def test_an_assumption_stays_one_when_the_exported_file_is_the_model(tmp_path):
    folder, _ = export_module(tmp_path, small_net(), image_size=16)
    again = loading.load(ModelSettings(model=str(folder.model_file)), {})
    assert again.origins.provenance == {"recipe": "assumed", "task": "assumed"}


def test_the_weights_own_names_in_another_order_are_refused(tmp_path):
    torch.save({"model": small_net().state_dict(), "classes": list("edcba")}, tmp_path / "trained.pt")
    (tmp_path / "names.txt").write_text("\n".join("abcde"))
    with pytest.raises(InputError, match="order"):
        export_module(
            tmp_path,
            small_net(),
            image_size=16,
            checkpoint=tmp_path / "trained.pt",
            labels=tmp_path / "names.txt",
        )


def scores_of(report):
    return [item["score"] for item in sorted(report["prediction"]["predictions"], key=lambda i: i["index"])]


def test_a_grey_model_answers_as_in_training(tmp_path):
    from torchvision import transforms

    with pytest.raises(InputError, match="Use CHANNELS=grey"):
        export_module(tmp_path, small_net(1), image_size=16)
    recipe = {"image_size": 16, "fit": "stretch", "interpolation": "bilinear", "mean": 0.13, "std": 0.31}
    folder, report = export_module(tmp_path, small_net(1), channels="grey", task="classification", **recipe)
    steps = [transforms.Grayscale(), transforms.Resize((16, 16)), transforms.ToTensor()]
    inputs = transforms.Compose([*steps, transforms.Normalize(0.13, 0.31)])(Image.open(CAT).convert("RGB"))
    assert scores_of(report) == pytest.approx(small_net(1)(inputs[None])[0].softmax(0).tolist(), abs=1e-5)
    assert folder.info.provenance == {"recipe": "given", "task": "given"}


def test_following_the_advice_for_a_caffe_model_gives_its_scores(tmp_path):
    mean, module = (103.9, 116.8, 123.7), small_net()
    module[0].weight.data /= 64
    with pytest.raises(ValueError, match=r"(?s)PIXEL_SCALE=255.*STD=1.*CHANNELS=bgr"):
        ModelSettings(mean=mean)
    advised = {"pixel_scale": 255, "std": 1, "channels": "bgr"}
    _, report = export_module(tmp_path, module, image_size=16, fit="stretch", mean=mean, **advised)
    pixels = np.asarray(Image.open(CAT).convert("RGB").resize((16, 16), Image.Resampling.BILINEAR))
    inputs = torch.tensor(pixels[..., ::-1] - np.array(mean), dtype=torch.float32).permute(2, 0, 1)
    assert scores_of(report) == pytest.approx(module(inputs[None])[0].softmax(0).tolist(), abs=1e-5)


@pytest.mark.parametrize(("values", "is_warned"), [({}, True), ({"white_level": 4095}, False)])
def test_a_12_bit_sample_gets_the_warning_that_names_white_level(tmp_path, values, is_warned):
    file = io.BytesIO()
    Image.fromarray(np.asarray(Image.open(CAT).convert("L")).astype(np.uint16) * 16).save(file, "PNG")
    _, report = export_module(tmp_path, small_net(), file.getvalue(), image_size=16, **values)
    assert any("WHITE_LEVEL" in note for note in report["notes"]) == is_warned
