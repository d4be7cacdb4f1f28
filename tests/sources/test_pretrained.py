"""Real weights from Hugging Face, and timm."""

import pytest
import torch
from PIL import Image

from tests.sources.support import assert_same_weights, cat_for, loaded, refusal
from tests.support import CAT, REFERENCE
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import recipes
from torchcrate.preprocessing.pipeline import prepare

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, REFERENCE),
        (
            {"resize": 224, "interpolation": "bilinear"},
            dict(zip(REFERENCE, (0.7841, 0.1368, 0.0551), strict=True)),
        ),
    ],
)
def test_resnet50_gives_the_reference_scores(settings, expected):
    model = loaded("resnet50", **settings)
    scores, indices = model.module(cat_for(model))[0].softmax(0).topk(3)
    found = {model.labels[index]: float(score) for index, score in zip(indices, scores, strict=True)}
    assert found == pytest.approx(expected, abs=1e-3)
    assert model.weights.licence == "Apache-2.0"
    assert all(settings and "although the weights were saved with" in note for note in model.notes)


def test_timm_gives_what_timm_itself_gives():
    import timm

    original = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(original))
    model = loaded("timm:resnet18")
    torch.testing.assert_close(
        model.module(cat_for(model)), original(transform(Image.open(CAT).convert("RGB"))[None])
    )
    assert model.labels[285] == "Egyptian cat"
    assert model.weights.sha256 == loaded("resnet18").weights.sha256
    assert "would be random" in refusal(loaded, "timm:resnet18", model_args={"num_classes": 5})
    assert loaded("timm:resnet18", model_args={"num_classes": 0}).task == "raw"


def test_a_fine_tuned_timm_model(tmp_path):
    import timm

    torch.save(
        state := timm.create_model("test_vit", num_classes=3).state_dict(), path := tmp_path / "best.pth"
    )
    model = loaded("timm:test_vit", checkpoint=path)
    assert_same_weights(model.module, state)
    assert (model.labels, model.recipe.size, model.recipe.mean) == (None, (160, 160), (0.5,) * 3)
    fixed = {"checkpoint": path, "model_args": {"dynamic_img_size": False}}
    assert "Use IMAGE_SIZE=160" in refusal(loaded, "timm:test_vit", image_size=224, **fixed)
    assert loaded("timm:test_vit", weights="none", model_args={"img_size": 32}).recipe.size == (32, 32)


@pytest.mark.parametrize("mode", ["squash", "border"])
def test_a_squashed_or_bordered_picture_is_timms(mode):
    import timm

    config = {"input_size": (3, 32, 48), "crop_pct": 0.9, "crop_mode": mode, "interpolation": "bicubic"}
    config |= {"mean": (0.5,) * 3, "std": (0.25,) * 3}
    recipe = recipes.overridden(recipes.from_timm(config), ModelSettings())
    expected = timm.data.create_transform(**config)(Image.open(CAT).convert("RGB"))
    torch.testing.assert_close(torch.from_numpy(prepare(CAT.read_bytes(), recipe).array), expected)


@pytest.mark.parametrize(
    ("name", "is_embedding"),
    [
        ("vit_base_patch32_clip_224", False),
        ("vit_base_patch32_clip_224.openai", True),
        ("convnext_large_mlp.clip_laion2b_ft_320", True),
        ("fastvit_mci0", True),
    ],
)
def test_clip_weights_are_judged_by_their_resolved_tag(name, is_embedding):
    from torchcrate.builder.sources.from_timm import build

    assert build._is_embedding(name, build._config(name)) is is_embedding


def test_a_checkpoint_of_a_clip_architecture_is_a_classifier(tmp_path):
    import timm

    name = "vit_xsmall_patch16_clip_224"
    torch.save(timm.create_model(name, num_classes=3).state_dict(), path := tmp_path / "best.pth")
    assert loaded(f"timm:{name}", checkpoint=path).task == "classification"


def test_names_that_timm_does_not_know():
    assert "Did you mean convnext_tiny" in refusal(loaded, "timm:convnex_tiny")
    assert "resnet18.a1_in1k" in refusal(loaded, "timm:resnet18.a9")
