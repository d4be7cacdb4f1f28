"""Weights in a checkpoint that the model has no place for."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.models.tiny import classifier
from tests.sources.support import TINY, assert_same_weights, identity, loaded, notes, refusal

MODEL = f"{TINY}:classifier"
TRAINED = classifier(seed=7).state_dict()
OTHER = classifier(seed=8).state_dict()
LAYER = nn.Linear(10, 3).state_dict()


def behind(prefix, state=TRAINED):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        torch.save(content, path := tmp_path / "last.ckpt")
        return path

    return saved


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ({"state_dict": behind("features.") | behind("classifier.", LAYER)}, "classifier"),
        ({"backbone": TRAINED, "head": LAYER}, "head.*"),
        ({"model": TRAINED | behind("blocks.4.", LAYER)}, "blocks.4"),
        (TRAINED | {"logit_scale": torch.tensor(2.0)}, "logit_scale"),
        ({"model": TRAINED, "temperature": nn.Parameter(torch.ones(1))}, "temperature"),
        ({"state_dict": behind("net.") | {"mean": torch.ones(3, 1, 1)}}, "state_dict.mean"),
        ({"state_dict": behind("a.") | behind("b.", OTHER)}, "b"),
        (behind("net.") | behind("metric_fc.", LAYER), "metric_fc"),
        (TRAINED | behind("ema.conv1x1.", LAYER), "ema"),
        (TRAINED | {"fc.lora_A": torch.ones(2, 8), "fc.lora_B": torch.ones(10, 2)}, "*lora_*"),
    ],
)
def test_learned_weights_are_refused_until_they_are_named(saved, content, pattern):
    path = saved(content)
    message = refusal(loaded, MODEL, checkpoint=path)
    assert "IGNORE_WEIGHTS" in message and pattern.strip("*") in message
    assert "IGNORE_WEIGHTS" in refusal(loaded, MODEL, checkpoint=path, ignore_weights="other")
    model = loaded(MODEL, checkpoint=path, ignore_weights=f"other, {pattern}")
    assert_same_weights(model.module, TRAINED)
    assert "other matches none" in notes(model)


@pytest.mark.parametrize(
    "content",
    [
        behind("student.") | behind("teacher.", LAYER),
        TRAINED | {"criterion.pos_weight": torch.ones(10), "loss_fn.weight": torch.ones(10)},
        {"model": TRAINED, "ema": {"shadow_params": list(OTHER.values())}, "best_model": OTHER},
        behind("model.") | {f"model_ema.{key.replace('.', '')}": value for key, value in OTHER.items()},
        {"model": TRAINED, "confusion": torch.eye(10), "anything": torch.ones(3)},
        behind("net.") | {"val_acc.total": torch.ones(1), "class_weights": torch.ones(10)},
        behind("net.") | {"head.weight": TRAINED["fc.weight"]},
    ],
)
def test_a_trainers_own_tensors_and_second_names_are_passed_over(saved, content):
    assert_same_weights(loaded(MODEL, checkpoint=saved(content)).module, TRAINED)


def test_choosing_one_set_passes_over_the_others(saved):
    path = saved({"fold0": TRAINED, "fold1": OTHER})
    assert "CHECKPOINT_KEY" in refusal(loaded, MODEL, checkpoint=path)
    assert_same_weights(loaded(MODEL, checkpoint=path, checkpoint_key="fold1").module, OTHER)


def test_the_models_own_weights_cannot_be_ignored(saved):
    assert_same_weights(loaded(MODEL, checkpoint=saved(TRAINED), ignore_weights="*").module, TRAINED)
    assert "CHECKPOINT is not" in refusal(identity, MODEL, ignore_weights="fc")


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.weight_norm,
        lambda layer: nn.utils.weight_norm(layer, dim=None),
        parametrizations.weight_norm,
        lambda layer: parametrizations.weight_norm(layer, dim=1),
    ],
)
def test_weights_saved_in_two_parts(saved, change):
    trained, pictures = classifier(seed=7), torch.randn(2, 3, 16, 16)
    change(trained.conv), change(trained.fc)
    with torch.no_grad():
        for parameter in trained.parameters():
            parameter.add_(torch.rand_like(parameter))
    model = loaded(MODEL, checkpoint=saved({"model": behind("module.", trained.state_dict())}))
    torch.testing.assert_close(model.module(pictures), trained(pictures), rtol=1e-4, atol=1e-4)


def test_spectral_norm_is_not_taken_for_pruning(saved):
    nn.utils.spectral_norm((trained := classifier()).fc)
    assert "fc.weight_u" in refusal(loaded, MODEL, checkpoint=saved(trained.state_dict()))
