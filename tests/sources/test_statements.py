"""What a checkpoint or a configuration states is used, or the conflict is refused."""

import json
from argparse import Namespace

import pytest
import timm
import torch
from PIL import Image
from torchvision import models

from tests.models.tiny import classifier
from tests.sources.support import TINY, cat_for, identity, loaded, notes, refusal
from tests.support import CAT

MODEL = f"{TINY}:classifier"
TRAINED = classifier(num_classes=3).state_dict()
DATA = {"mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.8, "interpolation": "bilinear"}
FACTORY = """
from torch import nn

def build(activation, width=2, pretrained=False, pool="avg"):
    assert not pretrained
    pooling = nn.AdaptiveMaxPool2d if pool == "max" else nn.AdaptiveAvgPool2d
    return nn.Sequential(nn.Conv2d(3, width, 1), getattr(nn, activation)(), pooling(1), nn.Flatten())
"""


@pytest.fixture
def saved(tmp_path):
    def saved(state=TRAINED, **beside):
        torch.save({"state_dict": state, **beside}, path := tmp_path / "last.ckpt")
        return path

    return saved


def assert_answers_as(model, trained, size):
    expected = timm.data.create_transform(size, **DATA)(Image.open(CAT).convert("RGB"))[None]
    torch.testing.assert_close(cat_for(model), expected, atol=0.02, rtol=0)
    torch.testing.assert_close(model.module(expected), trained.eval()(expected))


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize(
    "beside",
    [
        {"args": Namespace(img_size=32, **DATA)},
        {"hyper_parameters": {"image_size": [32, 32]}, "datamodule_hyper_parameters": DATA},
        {"cfg": {"DATA": {"INPUT_SIZE": (3, 32, 32), **DATA}, "mixup": {"mean": 0.1, "std": 0.1}}},
        {**DATA, "input_size": 32, "mean": torch.tensor([0.5] * 3)},
        {"args": Namespace(**DATA, val_crop_size=32, val_resize_size=40, train_crop_size=24)},
    ],
)
def test_a_stated_recipe(saved, beside, allow_pickle):
    model = loaded(MODEL, checkpoint=saved(**beside), allow_pickle=allow_pickle)
    assert_answers_as(model, classifier(num_classes=3), 32)
    assert "recipe is assumed" not in notes(model)


@pytest.mark.parametrize(
    ("config", "channels"),
    [
        ({"data_preprocessor": {**DATA, "to_rgb": False}}, "bgr"),
        ({"data_preprocessor": {**DATA, "to_rgb": True}}, "rgb"),
        ({"INPUT": {**DATA, "FORMAT": "BGR"}}, "bgr"),
    ],
)
def test_a_stated_order_of_channels(saved, config, channels):
    assert loaded(MODEL, checkpoint=saved(cfg=config)).recipe.channels == channels


def test_metrics_are_not_a_recipe(saved):
    model = loaded(MODEL, checkpoint=saved(mean=0.9, std=0.1, metrics={"mean": [0.1] * 3}))
    assert model.recipe.mean == (0.485, 0.456, 0.406) and model.recipe.std == (0.229, 0.224, 0.225)


def test_a_setting_settles_statements_that_disagree(saved):
    path = saved(args={"img_size": 32, "crop_pct": 0.5}, config={"image_size": 48})
    message = refusal(loaded, MODEL, checkpoint=path)
    assert "args.img_size" in message and "config.image_size" in message and "Set IMAGE_SIZE" in message
    model = loaded(MODEL, checkpoint=path, image_size=16)
    assert (model.recipe.size, model.recipe.resize) == ((16, 16), (32, 32))
    assert "IMAGE_SIZE=32" in notes(model)


def test_a_mean_on_another_scale_needs_that_scale(saved):
    path = saved(cfg={"mean": [103.5, 116.25, 123.5], "std": [57, 57, 58]})
    assert "PIXEL_SCALE=255" in refusal(loaded, MODEL, checkpoint=path)
    recipe = loaded(MODEL, checkpoint=path, pixel_scale=255, channels="bgr").recipe
    assert (recipe.mean, recipe.std) == ((103.5, 116.25, 123.5), (57, 57, 58))


def test_multi_label(saved, tmp_path):
    config = {"id2label": dict(enumerate("abcdefghij")), "problem_type": "single_label_classification"}
    (labels := tmp_path / "config.json").write_text(json.dumps(config))
    single = identity(MODEL, labels=labels)
    assert loaded(MODEL, labels=labels).task == "classification"
    path = saved(classifier().state_dict(), hyper_parameters={"task": "multilabel"})
    assert loaded(MODEL, checkpoint=path).task == "multilabel"
    assert "Set TASK" in refusal(loaded, MODEL, checkpoint=path, labels=labels)
    labels.write_text(json.dumps(config | {"problem_type": "multi_label_classification"}))
    assert loaded(MODEL, labels=labels).task == "multilabel"
    assert identity(MODEL, labels=labels) != single


def test_class_order(saved, tmp_path):
    assert loaded(MODEL, checkpoint=saved(args=Namespace(classes=["c", "a", "b"]))).labels == ("c", "a", "b")
    (labels := tmp_path / "labels.txt").write_text("a\nb\nC")
    assert "has it as class 1" in refusal(loaded, MODEL, checkpoint=saved(classes=list("cab")), labels=labels)
    path = saved(classes=["c", "a", "b"], class_to_idx={"a": 0, "b": 1, "c": 2})
    assert "different orders" in refusal(loaded, MODEL, checkpoint=path)
    assert loaded(MODEL, checkpoint=path, labels=labels).labels == ("a", "b", "C")


def test_numbered_folders_count_before_a_list_of_names(saved):
    path = saved(class_names=["a", "b", "c"], class_to_idx={"1": 0, "10": 1, "2": 2})
    assert loaded(MODEL, checkpoint=path).labels == ("1", "10", "2")


def test_a_factory_gets_its_saved_arguments(saved, tmp_path):
    (file := tmp_path / "saved_net.py").write_text(FACTORY)
    exec(FACTORY, scope := {})
    trained, pictures = scope["build"]("Tanh", 4, pool="max"), torch.randn(1, 3, 8, 8)
    hyper = {"activation": "Tanh", "width": 4, "pretrained": True, "lr": 0.1}
    path = saved(trained.state_dict(), hyper_parameters=hyper, args=Namespace(gp="max"))
    torch.testing.assert_close(loaded(f"{file}:build", checkpoint=path).module(pictures), trained(pictures))
    changed = loaded(f"{file}:build", checkpoint=path, model_args={"activation": "ReLU", "pool": "avg"})
    assert [type(layer).__name__ for layer in changed.module[1:3]] == ["ReLU", "AdaptiveAvgPool2d"]


def test_a_model_that_cannot_pool_as_stated(saved):
    path = saved(models.squeezenet1_1(num_classes=2).state_dict(), args=Namespace(gp="max"))
    assert "pools with max" in refusal(loaded, "squeezenet1_1", checkpoint=path)


@pytest.mark.parametrize(
    ("name", "built", "stated"),
    [
        ("test_resnet", {"global_pool": "max"}, {"gp": "max"}),
        ("test_resnet", {"act_layer": "silu"}, {"gp": None, "model_kwargs": {"act_layer": "silu"}}),
        ("test_vit", {"img_size": 32}, {"gp": None}),
    ],
)
def test_timms_training_arguments(saved, name, built, stated):
    trained = timm.create_model(name, num_classes=3, **built)
    path = saved(
        trained.state_dict(), args=Namespace(model=name, img_size=32, input_size=None, **DATA, **stated)
    )
    assert_answers_as(loaded(f"timm:{name}", checkpoint=path), trained, 32)
    assert f"MODEL=timm:{name}" in refusal(loaded, "timm:test_convnext", checkpoint=path)


def test_a_folder_that_timm_saved(tmp_path):
    overlay = {**DATA, "input_size": (3, 32, 32)}
    trained = timm.create_model(
        "test_resnet", num_classes=2, global_pool="max", pretrained_cfg_overlay=overlay
    )
    timm.models._hub.save_for_hf(trained, tmp_path, {"label_names": ["b", "a"]}, safe_serialization=True)
    model = loaded("timm:test_resnet", checkpoint=(path := tmp_path / "model.safetensors"))
    assert_answers_as(model, trained, 32)
    assert model.labels == ("b", "a")
    before = identity("timm:test_resnet", checkpoint=path)
    (tmp_path / "config.json").unlink()
    assert identity("timm:test_resnet", checkpoint=path) != before
