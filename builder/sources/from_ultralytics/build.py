"""From an Ultralytics file to a draft, with the size, names and recipe that it stores."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import user_code
from torchcrate.builder.sources.checkpoint.read import load_script
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.from_ultralytics import heads, kinds, library
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.runtimes.pytorch.torchscript import quietly

_LICENCE = "AGPL-3.0"


def from_checkpoint(path: Path, settings: ModelSettings) -> Draft:
    user_code.reach_beside(path)
    with _blamed(path):
        model = library.opened(path, ".pt")
        head, channels = type(model.model.model[-1]).__name__, model.model.yaml.get("channels", 3)
    kinds.check_model(path, model.task, head, channels)
    with _blamed(path):
        predictor = library.predictor_of(model, settings.image_size)
    size = _size_of(predictor, settings)
    network = copy.deepcopy(predictor.model.model).to(memory_format=torch.contiguous_format)
    if model.task == "classify":
        network.model[-1] = heads.Logits(network.model[-1])
        recipe = _stored_recipe(path, predictor.transforms, size)
    else:
        network.model[-1] = heads.Boxes(network.model[-1], size)
        recipe = _usual_recipe(model.task, size)
    draft = _draft(network, model.task, recipe, predictor.model.names, model.ckpt.get("license"))
    return replace(draft, library=library.Ultralytics(predictor))


def from_script(path: Path, stored: Mapping[str, Any], settings: ModelSettings, has_library: bool) -> Draft:
    arguments, (height, width) = stored.get("args", {}), stored["imgsz"]
    size = settings.image_size or (height, width)
    if size != (height, width) and not arguments.get("dynamic"):
        raise InputError(
            f"{path} was exported for {size_text((height, width))}, and IMAGE_SIZE is {size_text(size)}.",
            "Leave IMAGE_SIZE out, or give the checkpoint as MODEL.",
        )
    module = load_script(path)
    heads.follow_the_input(module)
    if stored["task"] == "detect":
        module = _detector(module, stored, size)
    names, judge = stored["names"], None
    if has_library:
        with _blamed(path), quietly():
            predictor = library.predictor_of(library.opened(path, ".torchscript"), size)
        _size_of(predictor, settings)
        names, judge = predictor.model.names, library.Ultralytics(predictor)
    draft = _draft(module, stored["task"], _usual_recipe(stored["task"], size), names, stored.get("license"))
    if not has_library:
        if stored["task"] == "classify":  # the file holds no transforms
            draft.assumed = ("recipe",)
        draft.notes.append(
            "To have the answers compared with Ultralytics', install 'torchcrate[ultralytics]'."
        )
    return replace(draft, library=judge)


def _detector(traced: nn.Module, stored: Mapping[str, Any], size: tuple[int, int]) -> torch.jit.ScriptModule:
    has_nms = stored.get("args", {}).get("nms")
    with quietly(), torch.no_grad():
        # Older files do not say whether their head is end to end. Ultralytics goes by this shape too.
        is_final = has_nms or stored.get("end2end") or _row_length(traced, size) == 6
        wrapper: nn.Module = heads.ExportedCandidates(traced)
        if is_final:
            wrapper = heads.ExportedDetections(traced, int(stored.get("batch", 1)) if has_nms else 0)
        scripted: torch.jit.ScriptModule = torch.jit.script(wrapper)
    return scripted


def _row_length(traced: nn.Module, size: tuple[int, int]) -> int:
    try:
        return int(traced(torch.zeros(1, 3, *size)).shape[-1])
    except RuntimeError as error:
        raise InputError(
            f"The file does not run in fp32 at {size_text(size)}: {str(error).strip().splitlines()[-1]}",
            "Check IMAGE_SIZE, export it again without half precision, or give the checkpoint as MODEL.",
        ) from error


def _draft(module: nn.Module, task: str, recipe: Recipe, names: Mapping[Any, Any], licence: Any) -> Draft:
    labels = tuple(str(names[key]) for key in sorted(names, key=int))
    return Draft(
        module,
        "ultralytics",
        licence=str(licence or _LICENCE).partition(" License (")[0],
        task=kinds.TASKS[task],
        recipe=recipe,
        is_certain=True,
        labels=labels,
        has_own_labels=True,
        classes=len(labels),
    )


def _size_of(predictor: Any, settings: ModelSettings) -> tuple[int, int]:
    height, width = predictor.imgsz
    if settings.image_size not in (None, (height, width)):
        raise InputError(
            f"IMAGE_SIZE must be a multiple of this model's stride, {predictor.model.stride}.",
            f"Use IMAGE_SIZE={size_text((height, width))}.",
        )
    return height, width


def _usual_recipe(task: str, size: tuple[int, int]) -> Recipe:
    plain = Recipe(size, size, "bilinear", (0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
    if task == "detect":
        return replace(plain, fit="letterbox", pad_color=(114, 114, 114), resizer="opencv")
    return replace(plain, fit="crop" if size[0] == size[1] else "stretch")


def _stored_recipe(path: Path, transforms: Any, size: tuple[int, int]) -> Recipe:
    """A classifier's checkpoint holds the transforms that it was validated with."""
    steps = getattr(transforms, "transforms", [transforms])
    names = [type(step).__name__ for step in steps]
    if names != ["Resize", "CenterCrop", "ToTensor", "Normalize"]:
        raise InputError(
            f"{path} prepares its pictures with {', '.join(names)}, which no recipe reproduces.",
            "Set `model.model.transforms = classify_transforms(size)` if that suits it, and save it again.",
        )
    resize, _, _, normalise = steps
    return replace(
        _usual_recipe("classify", size),
        fit="crop" if isinstance(resize.size, int) else "stretch",
        interpolation=resize.interpolation.value,
        mean=tuple(round(float(value), 7) for value in normalise.mean),
        std=tuple(round(float(value), 7) for value in normalise.std),
    )


@contextmanager
def _blamed(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        said = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Ultralytics cannot load and run {path}: {said}",
            "Give a whole file from training, `YOLO.save` or `yolo export`. Install the Ultralytics that "
            "wrote it or a later one, and any package that it names.",
        ) from error
