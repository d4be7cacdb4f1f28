"""From settings to a model in memory, with its task, recipe and labels."""

import copy
import random
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from torchcrate.builder.errors import InputError
from torchcrate.builder.model import state
from torchcrate.builder.model.labels import read_labels
from torchcrate.builder.model.snapshot import Snapshot, name_of, undone
from torchcrate.builder.model.sources import detectors, from_user, probe, recipes, spec, user_code
from torchcrate.builder.model.sources.draft import Draft
from torchcrate.builder.model.sources.loaded import Loaded
from torchcrate.builder.model.sources.random_weights import enliven
from torchcrate.builder.model.sources.stored import stored
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.folder import Task, Weights

_FORMS = {
    "classification": "scores of shape [batch, classes]",
    "segmentation": "scores of shape [batch, classes, height, width]",
    "detection": "a dict of boxes, labels and scores for each picture",
}


def load(settings: ModelSettings, revisions: Mapping[str, str]) -> Loaded:
    """Seeds the process's random number generators, so run it in a worker."""
    source = spec.source_of(settings)
    weights = spec.weights_of(settings, source)
    labels = read_labels(settings.labels) if settings.labels else None
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    match source:
        case spec.Torchvision(name):
            from torchcrate.builder.model.sources import from_torchvision

            draft = from_torchvision.draft(name, weights, stored(weights, settings, revisions), settings)
        case spec.Timm(name):
            from torchcrate.builder.model.sources import from_timm

            draft = from_timm.draft(name, weights, settings, revisions)
        case spec.Scripted(path):
            draft = from_user.of_file(path)
            draft = found.into(draft) if (found := stored(weights, settings, revisions)) else draft
        case spec.Factory():
            return _from_factory(source, weights, labels, settings, revisions)
    return _finished(draft, weights, labels, settings)


def _from_factory(
    source: spec.Factory,
    weights: spec.WeightsSpec,
    labels: tuple[str, ...] | None,
    settings: ModelSettings,
    revisions: Mapping[str, str],
) -> Loaded:
    with user_code.without_bytecode():
        draft, head = from_user.of_factory(source, settings)
        # Only now, so that a pickled model finds its classes.
        found = stored(weights, settings, revisions)
        draft = found.into(draft, head) if found else draft
        return _finished(draft, weights, labels, settings, source.attribute)


def from_module(module: nn.Module, settings: ModelSettings) -> Loaded:
    """Works on a copy: the caller's module keeps its mode, device and gradients."""
    if not isinstance(module, nn.Module):
        raise InputError(f"A {type(module).__name__} is not a model.", "Give a torch.nn.Module.")
    draft = from_user.of_module(module, "module")
    # deepcopy refuses tensors that a training step has left on the module, attached to its graph.
    held = (value for part in draft.module.modules() for value in vars(part).values())
    detached = {id(value): value.detach().clone() for value in held if isinstance(value, torch.Tensor)}
    with torch.no_grad():  # or the copy of a TorchScript module stays attached to the original
        draft.module = copy.deepcopy(draft.module, detached)
    draft.module.zero_grad(set_to_none=True)
    weights = spec.weights_of(settings, None)
    draft = found.into(draft) if (found := stored(weights, settings, {})) else draft
    return _finished(draft, weights, read_labels(settings.labels) if settings.labels else None, settings)


def _finished(
    draft: Draft,
    weights: spec.WeightsSpec,
    labels: tuple[str, ...] | None,
    settings: ModelSettings,
    factory_name: str = "",
) -> Loaded:
    module = _for_inference(draft.module)
    run = probe.Runner(module, settings.forward_args or {})
    run.check_arguments()
    own = draft.recipe or detectors.recipe_of(module) or recipes.IMAGENET
    size = settings.image_size or own.size
    if size != own.size:
        detectors.work_at(module, size)
    with undone(module):
        task, classes = _task_and_classes(draft, run, own, settings, factory_name)
    crops = own.fit == "crop" or (own.fit == "stretch" and own.resize != own.size)
    if task in ("detection", "segmentation") and crops and not draft.is_certain:
        # A crop would leave part of the picture without an answer.
        own = replace(own, resize=own.size, fit="pad" if task == "detection" else "stretch")
    recipe = recipes.overridden(own, settings)
    if not draft.is_certain and (assumption := recipes.assumption(recipe, settings)):
        draft.notes.append(assumption)
    if isinstance(weights, spec.Random):
        before = Snapshot(module)
        changed = enliven(run, recipe, is_detector=detectors.recipe_of(module) is not None)
        rescaled = dict(module.named_parameters(remove_duplicate=False))
        before.restore(lambda place: name_of(place) not in rescaled)
        if changed or draft.source == "none":
            draft.source = "none"
            draft.notes.append("The weights are random: the predictions mean nothing.")
    return Loaded(
        module=module,
        task=task,
        recipe=recipe,
        labels=_labels(draft, labels, task, classes, settings),
        weights=Weights(draft.source, state.digest(module.state_dict()), draft.licence),
        forward_args=run.forward_args,
        takes_list=detectors.takes_list(module),
        notes=tuple(draft.notes),
    )


def _for_inference(module: nn.Module) -> nn.Module:
    # Some override `train` and return nothing, so these calls are not chained.
    module.to("cpu", torch.float32)
    module.eval()
    for parameter in module.parameters():
        parameter.requires_grad = False
    for part in module.modules():
        # Without this, a LightningModule's `trainer` raises when TorchScript looks at it.
        if hasattr(type(part), "_jit_is_scripting"):
            part._jit_is_scripting = True  # type: ignore[assignment]
    if type(module).__module__.startswith("torchvision."):
        from torchcrate.builder.model.sources.from_torchvision import with_plain_outputs

        with_plain_outputs(module)
    return module


def _task_and_classes(
    draft: Draft, run: probe.Runner, own: Recipe, settings: ModelSettings, factory_name: str
) -> tuple[Task, int | None]:
    size = settings.image_size or own.size
    task = settings.task or draft.task
    if draft.task == "detection" and task == "detection" and not run.forward_args:
        return task, detectors.class_count(draft.module)
    if task and task == draft.task and draft.classes and size == own.size and not run.forward_args:
        return task, draft.classes
    outputs: Any = run.at(size, own.size)
    fitting = probe.fitting_task(outputs)
    if task is None:
        has_labels = settings.labels or draft.has_own_labels
        task = fitting if has_labels else probe.likely_task(outputs, draft.module, size, factory_name)
        if fitting in ("classification", "segmentation") and not has_labels:
            other = (
                f"TASK={fitting} reads them as scores"
                if task == "raw"
                else "TASK=raw returns them as they are"
            )
            draft.notes.append(f"Judging by the model's outputs, the task is {task}; {other}.")
    if task not in (fitting, "raw"):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in probe.tensors_in(outputs)) or "no tensor"
        raise InputError(
            f"TASK={task} needs {_FORMS[task]}, and the model returns {shapes}.", f"Use TASK={fitting}."
        )
    scores = probe.scores_in(outputs)
    if task in ("detection", "raw") or scores is None:
        return task, detectors.class_count(draft.module)
    # A mask with one channel tells an object from its background.
    return task, max(scores.shape[1], 2 if task == "segmentation" else 1)


def _labels(
    draft: Draft, given: tuple[str, ...] | None, task: Task, classes: int | None, settings: ModelSettings
) -> tuple[str, ...] | None:
    if task == "raw":
        if given:
            raise InputError(
                "LABELS is set, and this model's outputs are not read as classes.",
                "Leave LABELS out, or check TASK.",
            )
        return None
    if given:
        if classes is not None and len(given) != classes:
            lacks_background = task != "classification" and len(given) == classes - 1
            raise InputError(
                f"LABELS={settings.labels} has {len(given)} names ({', '.join(given[:3])}...), "
                f"and the model has {classes} classes.",
                "Class 0 is usually the background: add a first name for it."
                if lacks_background
                else "Give one name for each of the model's outputs, in their order, and nothing else.",
            )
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
