"""From settings to a model in memory, with its task, recipe and labels."""

import copy
import random
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from torchcrate.builder import private_api
from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import (
    detectors,
    infer_task,
    origins,
    recipes,
    source_of,
    state_dict,
    user_code,
    weights,
)
from torchcrate.builder.sources.draft import Draft, of_module
from torchcrate.builder.sources.from_transformers import in_user_code
from torchcrate.builder.sources.labels.order import Classes, names_for
from torchcrate.builder.sources.loaded import Loaded
from torchcrate.builder.sources.random_weights import enliven
from torchcrate.builder.sources.runner import Runner
from torchcrate.builder.sources.snapshot import Snapshot, name_of, undone
from torchcrate.builder.sources.stated.settings import stated_settings
from torchcrate.builder.sources.stored import read_stored
from torchcrate.serving import tasks
from torchcrate.serving.folder import Weights
from torchcrate.serving.tasks.base import Task


def load(settings: ModelSettings, revisions: Mapping[str, str]) -> Loaded:
    """Seeds the process's random number generators, so run it in a worker."""
    source = source_of(settings)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    with user_code.without_bytecode() if source.runs_user_code else nullcontext():
        return _finished(source.load(settings, revisions), source.weights(settings), settings)


def from_module(module: nn.Module, settings: ModelSettings) -> Loaded:
    """Works on a copy: the caller's module keeps its mode, device and gradients."""
    if not isinstance(module, nn.Module):
        raise InputError(f"A {type(module).__name__} is not a model.", "Give a torch.nn.Module.")
    draft = of_module(module, "module")
    # deepcopy refuses tensors that a training step has left on the module, attached to its graph.
    held = (value for part in draft.module.modules() for value in vars(part).values())
    detached = {id(value): value.detach().clone() for value in held if isinstance(value, torch.Tensor)}
    with torch.no_grad():  # or the copy of a TorchScript module stays attached to the original
        draft.module = copy.deepcopy(draft.module, detached)
    draft.module.zero_grad(set_to_none=True)
    chosen = weights.parse(settings) or weights.own(settings)
    stored = read_stored(chosen, settings, {})
    return _finished(stored.into(draft) if stored else draft, chosen, settings)


def _finished(draft: Draft, chosen: weights.WeightsSpec, settings: ModelSettings) -> Loaded:
    module = _for_inference(draft.module)
    in_user_code.advise(draft)
    draft.stated = stated_settings(draft, settings) | draft.stated
    settings = origins.with_stated(settings, draft)
    own = sources_own = draft.recipe or detectors.recipe_of(module) or recipes.IMAGENET
    run = Runner(
        module, settings.forward_args or {}, 1 if (settings.channels or own.channels) == "grey" else 3
    )
    run.check_arguments()
    size = settings.image_size or own.size
    if size != own.size:
        detectors.work_at(module, size)
    with undone(module):
        task, classes = infer_task.task_and_classes(draft, run, own.size, settings)
    crops = own.fit == "crop" or (own.fit == "stretch" and own.resize != own.size)
    if (fit := tasks.named(task).default_fit) and crops and not draft.is_certain:
        own = replace(own, resize=own.size, fit=fit)
    recipe = recipes.overridden(own, settings)
    is_known = draft.is_certain and "recipe" not in draft.assumed
    if not is_known and (assumption := recipes.assumption(recipe, settings)):
        draft.notes.append(assumption)
    if warning := recipes.scale_warning(recipe):
        draft.notes.append(warning)
    if isinstance(chosen, weights.Random):
        before = Snapshot(module)
        changed = enliven(run, recipe, is_detector=detectors.recipe_of(module) is not None)
        rescaled = dict(module.named_parameters(remove_duplicate=False))
        before.restore(lambda place: name_of(place) not in rescaled)
        if changed or draft.source == "none":
            draft.source = "none"
            draft.notes.append("The weights are random: the predictions mean nothing.")
    labels = _labels(draft, tasks.named(task), classes, settings)
    return Loaded(
        module=module,
        task=task,
        recipe=recipe,
        labels=labels,
        weights=Weights(draft.source, state_dict.digest(module.state_dict()), draft.licence),
        forward_args=run.forward_args,
        takes_list=detectors.takes_list(module),
        notes=tuple(draft.notes),
        library=draft.library,
        origins=origins.of(draft, settings, sources_own, recipe, task, labels),
    )


def _for_inference(module: nn.Module) -> nn.Module:
    # Some override `train` and return nothing, so these calls are not chained.
    module.to("cpu", torch.float32)
    module.eval()
    for parameter in module.parameters():
        parameter.requires_grad = False
    for part in module.modules():
        if hasattr(type(part), private_api.LIGHTNING_IS_SCRIPTING):
            setattr(part, private_api.LIGHTNING_IS_SCRIPTING, True)
    if type(module).__module__.startswith("torchvision."):
        from torchcrate.builder.sources.from_torchvision.build import with_plain_outputs

        with_plain_outputs(module)
    return module


def _labels(draft: Draft, task: Task, classes: int | None, settings: ModelSettings) -> tuple[str, ...] | None:
    if not task.has_classes:
        if settings.labels:
            raise InputError(
                "LABELS is set, and this model's outputs are not read as classes.",
                "Leave LABELS out, or check TASK.",
            )
        return None
    if settings.labels:
        trained = draft.labels if draft.has_own_labels and draft.statements else None
        known = Classes(classes, task.has_background, detectors.takes_list(draft.module), trained)
        given = names_for(settings.labels, known, draft.notes)
        if classes is not None and len(given) != classes:
            lacks_background = task.has_background and len(given) == classes - 1
            raise InputError(
                f"LABELS={settings.labels} has {len(given)} names ({', '.join(given[:3])}...), "
                f"and the model has {classes} classes.",
                "Class 0 is usually the background: add a first name for it."
                if lacks_background
                else "Give one name for each of the model's outputs, in their order, and nothing else.",
            )
        origins.refuse_other_order(given, draft, settings)
        return given
    if draft.labels is None or classes not in (None, len(draft.labels)):
        draft.notes.append("The classes have no names; give them with LABELS.")
        return None
    if draft.has_own_labels:
        draft.notes.append("The class names are those saved with the weights.")
    elif not draft.is_certain:
        draft.notes.append(
            f"The architecture's usual {len(draft.labels)} class names are assumed; LABELS sets others."
        )
    return draft.labels
