import pytest
import torch
from PIL import Image
from torchvision import models, transforms

from tests.sources.support import assert_same_weights, cat_for, identity, loaded, notes, refusal
from tests.support import CAT
from torchcrate.builder.errors import StepError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import recipes
from torchcrate.builder.sources.from_torchvision import zoo

SMALL = "shufflenet_v2_x0_5"


@pytest.fixture(autouse=True)
def torch_home(tmp_path, monkeypatch):
    """A download would show here."""
    monkeypatch.setenv("TORCH_HOME", str(home := tmp_path / "torch home"))
    return home


@pytest.fixture
def checkpoint(tmp_path, torch_home):
    def checkpoint(module):
        torch.save({"model": module.state_dict()}, path := tmp_path / "trained.pt")
        return path

    yield checkpoint
    assert not torch_home.exists()


def prepare_home(name, weights, module):
    path = zoo.MODELS[name].weights[weights].path
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(module.state_dict(), path)
    return path


def test_the_plain_recipe_from_a_prepared_torch_home():
    prepare_home("resnet18", "IMAGENET1K_V1", original := models.resnet18().eval())
    model = loaded("resnet18", weights="IMAGENET1K_V1", resize=224, interpolation="bilinear")
    plain = transforms.Compose(
        [
            transforms.Resize(224),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    torch.testing.assert_close(
        model.module(cat_for(model)), original(plain(Image.open(CAT).convert("RGB"))[None])
    )
    assert model.weights.source == "torchvision:ResNet18_Weights.IMAGENET1K_V1"
    assert model.labels[285] == "Egyptian cat"
    assert "not the file that torchvision published" in notes(model)


def test_the_recipe_belongs_to_the_weights():
    prepare_home("mobilenet_v2", "IMAGENET1K_V2", models.mobilenet_v2())
    model = loaded("mobilenet_v2")
    expected = models.MobileNet_V2_Weights.DEFAULT.transforms()(Image.open(CAT).convert("RGB"))
    torch.testing.assert_close(cat_for(model)[0], expected)
    assert model.recipe.resize == (232, 232) and "assumed" not in notes(model)


def test_a_changed_or_damaged_file_in_torch_home():
    absent = identity(SMALL)
    path = prepare_home(SMALL, "IMAGENET1K_V1", models.get_model(SMALL))
    assert identity(SMALL) != absent
    path.write_bytes(path.read_bytes()[:9999])
    message = refusal(loaded, SMALL, kind=StepError)
    assert str(path) in message and "Delete the file" in message


@pytest.mark.parametrize(
    ("settings", "size", "resize"),
    [
        ({}, (224, 224), (256, 256)),
        ({"image_size": 448}, (448, 448), (512, 512)),
        ({"image_size": "112x336"}, (112, 336), (128, 384)),
        ({"image_size": 160, "resize": 200}, (160, 160), (200, 200)),
        ({"fit": "stretch"}, (224, 224), (224, 224)),
        ({"fit": "stretch", "resize": 240}, (224, 224), (240, 240)),
    ],
)
def test_the_recipe_scales(settings, size, resize):
    recipe = recipes.overridden(recipes.IMAGENET, ModelSettings(**settings))
    assert (recipe.size, recipe.resize) == (size, resize)


def test_only_what_was_not_given_is_called_assumed():
    settings = ModelSettings(mean="0.5", std="0.25", interpolation="bicubic")
    recipe = recipes.overridden(recipes.IMAGENET, settings)
    assert (recipe.mean, recipe.std, recipe.interpolation) == ((0.5,) * 3, (0.25,) * 3, "bicubic")
    assert "assumed: IMAGE_SIZE=224 RESIZE=256." in recipes.assumption(recipe, settings)
    assert "no effect" in refusal(recipes.overridden, recipe, ModelSettings(fit="pad", resize=300))


def test_a_fine_tuned_head(checkpoint, tmp_path):
    path = checkpoint(trained := models.get_model(SMALL, num_classes=3))
    model = loaded(SMALL, checkpoint=path)
    assert_same_weights(model.module, trained.state_dict())
    assert model.labels is None and model.recipe == recipes.IMAGENET
    assert "recipe is assumed" in notes(model) and str(tmp_path) not in repr(model.weights)
    (labels := tmp_path / "labels.txt").write_text("a\nb\nc\n")
    assert loaded(SMALL, checkpoint=path, labels=labels).labels == ("a", "b", "c")
    labels.write_text("a\nb\n")
    assert "has 2 names" in refusal(loaded, SMALL, checkpoint=path, labels=labels)


@pytest.mark.slow
def test_a_deeper_network_does_not_pass_for_a_shallower_one(checkpoint):
    assert "Not in the model: layer1.2" in refusal(
        loaded, "resnet18", checkpoint=checkpoint(models.resnet34())
    )


def test_mnasnet_loads_without_its_version(tmp_path):
    torch.save(state := dict(models.mnasnet0_5().state_dict()), path := tmp_path / "plain.pt")
    assert_same_weights(loaded("mnasnet0_5", checkpoint=path).module, state)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_inceptions_keep_transform_input_and_return_a_tensor(checkpoint, name):
    # As people fine-tune them: the auxiliary heads keep their thousand classes.
    trained = models.get_model(name, transform_input=True, init_weights=False)
    trained.fc = torch.nn.Linear(trained.fc.in_features, 4)
    for layer in trained.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    path = checkpoint(trained.eval())
    model = loaded(name, checkpoint=path, image_size=96)
    batch = cat_for(model)
    torch.testing.assert_close(torch.jit.script(model.module)(batch), trained(batch))
    plain = loaded(name, checkpoint=path, image_size=96, model_args={"transform_input": False})
    assert not torch.allclose(plain.module(batch), trained(batch), rtol=1e-2)


@pytest.mark.slow
def test_a_vit_checkpoint_sets_its_size(checkpoint):
    path = checkpoint(models.vit_b_32(image_size=64, num_classes=2))
    assert loaded("vit_b_32", checkpoint=path).recipe.size == (64, 64)
    assert "Use IMAGE_SIZE=64" in refusal(loaded, "vit_b_32", checkpoint=path, image_size=224)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("fasterrcnn_mobilenet_v3_large_320_fpn", {}),
        ("ssdlite320_mobilenet_v3_large", {}),
        ("retinanet_resnet50_fpn", {}),
        ("keypointrcnn_resnet50_fpn", {"num_keypoints": 5}),
        ("deeplabv3_mobilenet_v3_large", {"aux_loss": True}),
    ],
)
def test_fine_tuned_detectors_and_segmenters(checkpoint, tmp_path, name, arguments):
    trained = models.get_model(name, weights_backbone=None, num_classes=3, **arguments)
    path = checkpoint(trained)
    (labels := tmp_path / "labels.txt").write_text("background\na\nb\n")
    model = loaded(name, checkpoint=path, labels=labels, image_size=64)
    assert_same_weights(model.module, {k: v for k, v in trained.state_dict().items() if "aux_" not in k})
    assert model.task == zoo.MODELS[name].task and model.recipe.fit != "crop"
    labels.write_text("a\nb\n")
    assert "background" in refusal(loaded, name, checkpoint=path, labels=labels, image_size=64)


@pytest.mark.slow
@pytest.mark.parametrize(("frozen", "variance", "eps"), [(True, 1, 0), (True, 0, 1e-5), (False, 1, 1e-5)])
def test_frozen_batch_norms_keep_the_epsilon_of_their_weights(tmp_path, frozen, variance, eps):
    name = "retinanet_resnet50_fpn"
    state = models.get_model(name, weights_backbone=None, num_classes=3).state_dict()
    state["backbone.body.layer1.0.bn1.running_var"][0] = variance
    kept = {key: value for key, value in state.items() if not (frozen and "num_batches" in key)}
    torch.save(kept, path := tmp_path / "trained.pt")
    model = loaded(name, checkpoint=path, image_size=64)
    path.unlink()
    assert {part.eps for part in model.module.modules() if isinstance(part, torch.nn.BatchNorm2d)} == {eps}
    assert ("eps=0" in notes(model)) == (eps == 0)
    assert all(level.isfinite().all() for level in model.module.backbone(cat_for(model)).values())


@pytest.mark.slow
def test_ssdlite_trained_from_a_pretrained_backbone(tmp_path):
    prepare_home("mobilenet_v3_large", "IMAGENET1K_V1", models.mobilenet_v3_large())
    trained = models.detection.ssdlite320_mobilenet_v3_large(num_classes=3)
    torch.save(trained.state_dict(), path := tmp_path / "trained.pt")
    assert_same_weights(loaded("ssdlite320_mobilenet_v3_large", checkpoint=path).module, trained.state_dict())


@pytest.mark.parametrize(
    ("name", "size"),
    [("googlenet", 64), ("efficientnet_b0", 64), pytest.param("vit_b_32", 224, marks=pytest.mark.slow)],
)
def test_random_weights_answer_to_their_input(name, size):
    model = loaded(name, weights="none", image_size=size)
    batch = cat_for(model)
    cat, other = model.module(torch.cat([batch, batch.flip(1, 2)]))
    assert 0.1 < cat.abs().max() < 100
    assert (cat - other).norm() > 0.01 * cat.norm()
    assert model.weights.source == "none" and "random" in notes(model)


def test_random_weights_are_the_same_on_any_thread_count():
    first = loaded(SMALL, weights="none", image_size=64)
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        assert loaded(SMALL, weights="none", image_size=64).weights == first.weights
    finally:
        torch.set_num_threads(threads)


def test_a_random_detector_finds_something_at_the_size_given():
    model = loaded("fasterrcnn_mobilenet_v3_large_320_fpn", weights="none", image_size="96x128")
    batch = list(cat_for(model))
    assert len(model.module(batch)[0]["boxes"]) > 0
    assert model.module.transform(batch)[0].image_sizes == [(96, 128)]
    assert model.takes_list and (model.recipe.mean, model.recipe.std) == ((0, 0, 0), (1, 1, 1))


def test_arguments_that_the_builder_does_not_take():
    assert "colour" in refusal(loaded, SMALL, weights="none", model_args={"colour": 1})
