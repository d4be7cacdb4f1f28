"""Loads a transformers model, with its processor's recipe, its task and its labels."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn

from torchcrate.builder.errors import InputError, TorchcrateError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.source_lines import explain
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.from_transformers import architectures, library, padding, wrappers
from torchcrate.builder.sources.from_transformers.files import Files
from torchcrate.builder.sources.from_transformers.recipes import recipe_of
from torchcrate.builder.sources.recipes import overridden
from torchcrate.builder.sources.state_dict import is_ignored
from torchcrate.serving import tasks

_LIBRARIES: dict[str, type[library.Transformers]] = {
    "classification": library.Classifier,
    "multilabel": library.Classifier,
    "raw": library.Transformers,
    "embedding": library.Embedder,
    "detection": library.Detector,
    "segmentation": library.Segmenter,
    "image": library.DepthEstimator,
}
# A text side, and a count that batch norms keep.
_UNNEEDED = ("text_model.*", "text_projection.*", "logit_scale", "logit_bias", "*.num_batches_tracked")
_KEYS_SHOWN = 3
_CONDITIONAL_DETR_KEEPS = 100


def draft(found: Files, settings: ModelSettings) -> Draft:
    architecture = architectures.architecture_of(found.config)
    task = architectures.task_of(found.config, found.title)
    with _explained(found):
        processor = transformers.AutoImageProcessor.from_pretrained(
            found.folder, trust_remote_code=settings.trust_remote_code
        )
        notes = _stretch_if_asked(processor, found.title, settings)
        recipe = recipe_of(processor, found.title, architecture in architectures.MASKED_DETECTORS)
    kind = _LIBRARIES[task]
    if recipe.fit == "pad" and not recipe.short_side:
        notes.append(_pad_if_asked(kind, found.title, settings))
        kind = library.FramedDetector
    model = _model(found, settings)
    if recipe.short_side:
        padding.check_backbone(model, found.title)
    if recipe.fit == "pad" and architecture in architectures.MASKED_DETECTORS:
        padding.check_mean(overridden(recipe, settings))
    has_classes = tasks.named(task).has_classes
    labels = _labels(model.config, found.title) if has_classes else None
    judge = kind(processor, model, recipe)
    if isinstance(judge, library.Segmenter):
        notes += _segmenter_notes(model, processor, found.title)
    return Draft(
        _wrapped(judge, architecture),
        found.source,
        found.licence,
        task=task,
        recipe=recipe,
        is_certain=True,
        labels=labels,
        classes=model.config.num_labels if has_classes else None,
        library=judge,
        notes=notes,
    )


def _stretch_if_asked(processor: Any, title: str, settings: ModelSettings) -> list[str]:
    """Depth Anything's processor gives each picture an input of its own shape."""
    if not getattr(processor, "keep_aspect_ratio", False):
        return []
    if settings.fit != "stretch":
        raise InputError(
            f"The processor of {title} keeps each picture's shape, and an exported model has one input size.",
            "Add FIT=stretch, and an IMAGE_SIZE of your pictures' shape. The answers are then those of "
            "transformers with keep_aspect_ratio=False, which differ from its usual ones.",
        )
    processor.keep_aspect_ratio = False
    return ["With FIT=stretch, the answers are those of transformers with keep_aspect_ratio=False."]


def _pad_if_asked(kind: type[library.Transformers], title: str, settings: ModelSettings) -> str:
    """Only the user knows whether the processor padded in training too, which decides what a box means."""
    if kind is not library.Detector:
        raise InputError(
            f"The processor of {title} pads, and its postprocessing does not take the padding off.",
            "If the model is also right with stretched pictures, save it with a processor that gives them.",
        )
    if settings.fit != "pad":
        raise InputError(
            f"The processor of {title} has a pad_size, and transformers' pipeline does not take that "
            "padding off the boxes.",
            "If the model was trained with this processor, add FIT=pad. Its boxes then count as shares of "
            "the padded input, as they did in training.",
        )
    return (
        "With FIT=pad, the boxes count as shares of the padded input, as in training. They are those of "
        "post_process_object_detection for the picture with its padding, and not those of the pipeline."
    )


def _model(found: Files, settings: ModelSettings) -> Any:
    name = architectures.architecture_of(found.config)
    own_code = (auto for auto, path in found.config.get("auto_map", {}).items() if path.endswith(f".{name}"))
    with _explained(found):
        if (kind := getattr(transformers, next(own_code, name), None)) is None:
            raise InputError(
                f"transformers {transformers.__version__} has no {name}, which {found.title} needs.",
                "Upgrade transformers. For a class of your own, use MODEL=file.py:factory.",
            )
        model, report = kind.from_pretrained(
            found.folder,
            dtype=torch.float32,
            trust_remote_code=settings.trust_remote_code,
            ignore_mismatched_sizes=True,  # so that they are reported, and refused below
            output_loading_info=True,
        )
    if fresh := {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}:
        raise InputError(
            f"{found.title} has no weights that fit {_some(fresh)} of {name}, so those would be random.",
            "Check `architectures` and `id2label` in config.json, or save the trained model again.",
        )
    ignored = (*_UNNEEDED, *filter(None, map(str.strip, (settings.ignore_weights or "").split(","))))
    if unused := {key for key in report["unexpected_keys"] if not is_ignored(key, ignored)}:
        raise InputError(
            f"{name} does not use {_some(unused)} of {found.title}, so it may be the wrong class.",
            "Check `architectures` in config.json. If the answers do not need them, name them in "
            "IGNORE_WEIGHTS, as keys, modules or globs with commas.",
        )
    return model.eval()


def _some(keys: set[str]) -> str:
    more = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
    return ", ".join(sorted(keys)[:_KEYS_SHOWN]) + more


def _labels(config: Any, title: str) -> tuple[str, ...] | None:
    if sorted(config.id2label) != list(range(config.num_labels)):
        raise InputError(
            f"id2label of {title} does not number its {config.num_labels} classes from 0 without gaps.",
            "Correct it in config.json, so that each key is that class's place in the outputs.",
        )
    names = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def _segmenter_notes(model: Any, processor: Any, title: str) -> list[str]:
    if model.config.num_labels == 1:
        raise InputError(
            f"{title} has one class, so transformers gives every pixel that class.",
            "Write a function that returns the model, use MODEL=file.py:factory, and set the recipe.",
        )
    if getattr(processor, "do_reduce_labels", False):
        return ["The processor has do_reduce_labels: class 0 is 1 in the masks that the model learned from."]
    return []


def _wrapped(judge: library.Transformers, architecture: str) -> nn.Module:
    """The module to export, whose outputs are those of `judge.row`."""
    if isinstance(judge, library.Detector):
        kind = wrappers.Detections
        if judge.recipe.fit == "pad" and architecture in architectures.MASKED_DETECTORS:
            kind = padding.PaddedDetections if judge.recipe.short_side else padding.MaskedDetections
        most = _CONDITIONAL_DETR_KEEPS if architecture.startswith("Conditional") else None
        return kind(judge.model, architecture in architectures.SIGMOID_DETECTORS, most)
    if isinstance(judge, library.Embedder):
        return wrappers.Embedding(judge.model)
    return wrappers.OneOutput(judge.model, judge.output)


@contextmanager
def _explained(found: Files) -> Iterator[None]:
    """transformers' loading report and progress bar would only repeat what torchcrate says."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (TorchcrateError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"transformers {transformers.__version__} cannot load {found.title}: {explain(error)}",
            "Check that from_pretrained and AutoImageProcessor load it, and that its files are whole.",
        ) from error
