"""Builds a timm model, with its own recipe and labels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

from torchcrate.builder.errors import InputError, StepError, did_you_mean
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import recipes
from torchcrate.builder.sources.checkpoint.fit import Head
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.from_timm import library, trained
from torchcrate.builder.sources.from_torchvision.build import imagenet_labels
from torchcrate.builder.sources.stored import Stored, read_stored
from torchcrate.builder.sources.weights import File, Hub, Own, WeightsSpec


def draft(name: str, weights: WeightsSpec, settings: ModelSettings, revisions: Mapping[str, str]) -> Draft:
    config = _config(name)
    given = settings.model_args or {}
    found = None
    if isinstance(weights, Own):
        made = _pretrained(name, config, settings, revisions)
    elif found := read_stored(weights, settings, revisions):
        trained.check_architecture(name, found.statements)
        given = trained.arguments(found.statements, config, given) | given
        found = replace(found, config=trained.data_config(found.statements, name) or found.config)
        made = _from_stored(name, found, given)
    else:
        made = Draft(_build(name, given), "none", is_certain=True)
    data = _at_built_size(found.config if found and found.recipe else config, given)
    is_classifier = getattr(made.module, "num_classes", 0) and not given.get("features_only")
    is_users = isinstance(weights, File) or made.has_own_labels
    is_embedding = not is_users and _is_embedding(name, config)
    has_scores = bool(is_classifier) and not is_embedding
    names = () if made.has_own_labels else made.labels or library.names_in(config)
    return replace(
        made,
        task="classification" if has_scores else "raw",
        recipe=recipes.from_timm(data),
        labels=made.labels or _labels(config),
        library=library.of(made.module, data, settings.image_size, names, has_scores),
    )


def _at_built_size(config: Mapping[str, Any], given: dict[str, Any]) -> Mapping[str, Any]:
    if not (size := given.get("img_size")) or "input_size" not in config:
        return config
    sides = (size, size) if isinstance(size, int) else (size[0], size[-1])
    return {**config, "input_size": (config["input_size"][0], *sides)}


def _is_embedding(name: str, config: dict[str, Any]) -> bool:
    """CLIP's projection counts as `num_classes` too. A name without a tag stands for its default one."""
    resolved = f"{name}.{config.get('tag', '')}"
    return any(word in resolved for word in ("clip", "siglip")) and "_ft_in" not in resolved


def _config(name: str) -> dict[str, Any]:
    if not timm.is_model(name):
        near = did_you_mean(name.partition(".")[0], timm.list_models())
        raise InputError(f"timm has no model called {name}.", f"{near}timm.list_models() gives them all.")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise InputError(f"timm has no weights called {name}.", f"Choose from {', '.join(tags)}.") from error
    return config.to_dict() if config else {}


def _build(name: str, arguments: dict[str, Any]) -> nn.Module:
    try:
        module: nn.Module = timm.create_model(name, **{"scriptable": True, **arguments})
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(
            f"timm cannot build {name} with these MODEL_ARGS: {error}",
            "Check them against timm's documentation.",
        ) from error
    return module


def _pretrained(
    name: str, config: dict[str, Any], settings: ModelSettings, revisions: Mapping[str, str]
) -> Draft:
    given = settings.model_args or {}
    if not config.get("hf_hub_id"):
        raise InputError(
            f"timm has no weights for {name} on Hugging Face.",
            "Give a CHECKPOINT, or WEIGHTS=none for random ones.",
        )
    if given.get("num_classes", 0) not in (0, config["num_classes"]):
        raise InputError(
            f"These weights have {config['num_classes']} classes, so another head would be random.",
            "Give the CHECKPOINT that you trained, or leave num_classes out of MODEL_ARGS.",
        )
    repo, _, revision = config["hf_hub_id"].partition("@")
    found = read_stored(Hub(repo, revision or None), settings, revisions)
    assert found is not None
    # timm's own loading renames old keys, and fits position embeddings to an img_size in MODEL_ARGS.
    overlay = {"state_dict": dict(found.checkpoint.tensors), "custom_load": False}
    try:
        module = _build(name, given | {"pretrained": True, "pretrained_cfg_overlay": overlay})
    except RuntimeError as error:
        raise StepError(f"{found.source} does not load into {name}: {error}", "Check MODEL_ARGS.") from error
    # Scripting would otherwise meet the weights a second time, in the model's config.
    module.pretrained_cfg.pop("state_dict", None)  # type: ignore[union-attr, operator]
    return Draft(
        module, found.source, found.licence or config.get("license"), is_certain=True, labels=found.labels
    )


def _from_stored(name: str, found: Stored, given: dict[str, Any]) -> Draft:
    module = _build(name, given)
    classes = getattr(module, "num_classes", None)
    # Self-supervised weights come without a head, and a fine-tuned model has one.
    if classes == 0 and "num_classes" not in given:
        headed = _build(name, given | {"num_classes": 1})
        added = headed.state_dict().keys() - module.state_dict().keys()
        if any(found.checkpoint.find(key) is not None for key in added):
            module, classes = headed, 1
    head = Head(classes, lambda count: _build(name, given | {"num_classes": count}))
    return found.into(Draft(module, "timm"), None if "num_classes" in given else head)


def _labels(config: dict[str, Any]) -> tuple[str, ...] | None:
    if names := config.get("label_names"):
        return tuple(names)
    if (subset := infer_imagenet_subset(config)) is None:
        return None
    if subset == "imagenet-1k":
        # The same classes under the same short names, whichever source a model has.
        return imagenet_labels()
    info = ImageNetInfo(subset)
    return tuple(info.index_to_description(index).partition(",")[0] for index in range(info.num_classes()))
