"""Builds a torchvision model and loads its weights."""

import inspect
import math
import socket
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from http.client import HTTPException
from typing import Any
from unittest import mock

import torch
from torch import nn
from torchvision import models

from torchcrate.builder import cache, private_api, progress
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import recipes
from torchcrate.builder.sources.base import Revisions
from torchcrate.builder.sources.checkpoint.fit import Head
from torchcrate.builder.sources.checkpoint.read import Checkpoint
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.from_torchvision import library, zoo
from torchcrate.builder.sources.stored import Stored, read_stored
from torchcrate.builder.sources.weights import Named, WeightsSpec
from torchcrate.preprocessing.recipe import Fit, Recipe

_AUXILIARY_HEADS = ("AuxLogits", "aux1", "aux2", "aux_classifier")
_INCEPTIONS = ("inception_v3", "googlenet")
# torchvision runs these with no epsilon in their frozen batch norms, if it loads their COCO_V1 weights.
_WITHOUT_EPSILON = tuple(
    f"{kind}_resnet50_fpn" for kind in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")
)
_STALL_SECONDS = 60


def with_plain_outputs(module: nn.Module) -> None:
    if (original := type(module)) in (models.Inception3, models.GoogLeNet):
        module.__class__ = type(original.__name__, (private_api.MainOutputOnly, original), {})


def imagenet_labels() -> tuple[str, ...]:
    return tuple(models.ResNet50_Weights.IMAGENET1K_V1.meta["categories"])


def draft(name: str, weights: WeightsSpec, settings: ModelSettings, revisions: Revisions) -> Draft:
    architecture = zoo.MODELS[name]
    chosen = weights.name if isinstance(weights, Named) else architecture.usual
    member = models.get_model_weights(name)[chosen]
    labels = tuple(member.meta["categories"])
    given = settings.model_args or {}
    stored = None
    if isinstance(weights, Named):
        made = _pretrained(name, member, architecture.weights[chosen], given)
    elif stored := read_stored(weights, settings, revisions):
        made = _from_stored(name, stored, len(labels), given)
    else:
        made = Draft(_build(name, _untrained(name) | given), "none", is_certain=True)
    module = made.module
    for head in _AUXILIARY_HEADS:
        if getattr(module, head, None) is not None:
            setattr(module, head, None)
    config = stored.config if stored and stored.recipe else None
    names = () if made.labels else labels
    return replace(
        made,
        task=architecture.task,
        recipe=made.recipe or _recipe(member.transforms(), architecture.weights[chosen].size, module),
        labels=made.labels or labels,
        library=library.of(module, member.transforms(), config, names, settings.image_size),
    )


def _recipe(preset: Any, side: int, module: nn.Module) -> Recipe | None:
    if not hasattr(preset, "resize_size"):
        return None  # A detector says what it needs itself.
    resize = preset.resize_size[0]
    fit: Fit = "crop" if hasattr(preset, "crop_size") else "stretch"
    recipe = Recipe(
        (side, side), (resize, resize), preset.interpolation.value, tuple(preset.mean), tuple(preset.std), fit
    )
    side = getattr(module, "image_size", side)  # a ViT may have been built for another
    return recipes.scaled(recipe, (side, side))


def _build(name: str, arguments: dict[str, Any]) -> nn.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            module: nn.Module = models.get_model(name, **arguments)
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(
            f"{name} cannot be built with these MODEL_ARGS: {error}",
            "Check them against torchvision's documentation. A CHECKPOINT sets the class count by itself.",
        ) from error
    return module


def _untrained(name: str) -> dict[str, Any]:
    """The arguments for the pretrained model's architecture, with nothing downloaded."""
    if name in _INCEPTIONS:
        return {"aux_logits": False, "transform_input": True, "init_weights": False}
    parameters = inspect.signature(models.get_model_builder(name)).parameters
    return {"weights_backbone": None} if "weights_backbone" in parameters else {}


def _pretrained(name: str, member: Any, published: zoo.Published, given: dict[str, Any]) -> Draft:
    if not published.path.exists():
        download(member.url, published)
    try:
        module = _build(name, given | {"weights": member})
    except InputError:
        raise
    except Exception as error:
        said = str(error).partition("\n")[0] or type(error).__name__
        raise StepError(
            f"{published.path} does not load into {name}: {said}",
            "Check MODEL_ARGS." if given else "Delete the file, and the next run downloads it again.",
        ) from error
    licence = member.meta.get("license")
    made = Draft(module, f"torchvision:{member!r}", is_certain=True, classes=len(member.meta["categories"]))
    if licence and "SWAG" in licence:
        made.licence = "CC-BY-NC-4.0"
        made.notes.append(f"These weights are not licensed for commercial use: {licence}")
    if not cache.file_sha256(published.path).startswith(published.hash_prefix):
        made.notes.append(f"{published.file} in TORCH_HOME is not the file that torchvision published.")
    return made


def download(url: str, published: zoo.Published) -> None:
    """torch checks the hash, and keeps a file only when it is whole."""
    published.path.parent.mkdir(parents=True, exist_ok=True)
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_STALL_SECONDS)
    try:
        with progress.step(f"Downloading {published.file}"):
            torch.hub.download_url_to_file(url, str(published.path), published.hash_prefix, progress=False)
    except (OSError, HTTPException, RuntimeError) as error:
        said = "the file was cut short or changed" if isinstance(error, RuntimeError) else error
        raise StepError(
            f"Cannot download {url}: {said}.",
            f"Run it again, or put the file at {published.path}. Other weights: WEIGHTS=hf:OWNER/REPO, "
            "CHECKPOINT=file, or WEIGHTS=none for random ones.",
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def _from_stored(name: str, stored: Stored, classes: int, given: dict[str, Any]) -> Draft:
    arguments = _untrained(name) | _implied_by(stored.checkpoint, name) | given

    def build(**more: int) -> nn.Module:
        with _matching_tail(stored.checkpoint, name):
            return _build(name, arguments | more)

    head = None if "num_classes" in given else Head(classes, lambda count: build(num_classes=count))
    made = Draft(build(), "torchvision", classes=None if given else classes)
    made = stored.into(made, head, training_only=tuple(f"{each}." for each in _AUXILIARY_HEADS))
    if name in _INCEPTIONS and "transform_input" not in given:
        made.notes.append(
            "transform_input is assumed on, as after fine-tuning torchvision's weights. If you trained from "
            """scratch, set MODEL_ARGS='{"transform_input": false}'."""
        )
    # Only a frozen batch norm saves no counter.
    if name in _WITHOUT_EPSILON and stored.checkpoint.find("body.bn1.num_batches_tracked") is None:
        _drop_epsilon(made)
    return made


def _drop_epsilon(made: Draft) -> None:
    norms = [part for part in made.module.modules() if isinstance(part, nn.BatchNorm2d)]
    # With a variance of zero, training cannot have done without one.
    if all(norm.running_var is not None and norm.running_var.min() > 0 for norm in norms):
        for norm in norms:
            norm.eps = 0.0
        made.notes.append(
            "The frozen batch norms are assumed to have eps=0, as after fine-tuning torchvision's COCO_V1 "
            "weights. If you began from other weights, build the model in a factory: MODEL=file.py:factory."
        )


def _implied_by(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """The builder's arguments that show in a checkpoint's shapes, the class count aside."""
    positions = checkpoint.find("encoder.pos_embedding")
    if name.startswith("vit_") and positions is not None and positions.ndim == 3:
        return {"image_size": math.isqrt(positions.shape[1] - 1) * int(name.rpartition("_")[2])}
    keypoints = checkpoint.find("kps_score_lowres.bias")
    if name.startswith("keypointrcnn") and keypoints is not None:
        return {"num_keypoints": keypoints.numel()}
    return {}


def _matching_tail(checkpoint: Checkpoint, name: str) -> AbstractContextManager[object]:
    """SSDlite's last layers are twice as wide when training began from a pretrained backbone.

    Its builder has no argument for that but the backbone's weights, which it would download.
    """
    last = checkpoint.find("backbone.features.1.3.0.weight") if name.startswith("ssdlite") else None
    if last is None or last.shape[:1] != (960,):
        return nullcontext()

    def backbone(**arguments: Any) -> Any:
        return models.mobilenet_v3_large(**arguments | {"reduced_tail": False})

    return mock.patch.object(models.detection.ssdlite, "mobilenet_v3_large", backbone)
