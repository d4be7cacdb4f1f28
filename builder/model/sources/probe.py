"""Running a model once, to learn whether it takes a size and what its outputs are."""

import inspect
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.model.blame import explain
from torchcrate.builder.model.sources import detectors
from torchcrate.builder.settings.fields import size_text
from torchcrate.serving.folder import Task
from torchcrate.serving.outputs import plain

_USUAL_SIDES = (224, 256, 384, 299, 512, 128, 96, 64, 32, 28)
_EMBEDDING_WORDS = re.compile(r"embed|emb\b|proj|feat|encod|latent|repr|descriptor", re.I)
_CLASSIFIER_WORDS = re.compile(r"class|cls|logit", re.I)


@dataclass(frozen=True)
class Runner:
    module: nn.Module
    forward_args: Mapping[str, Any]

    def __call__(self, batch: Tensor) -> Any:
        """The outputs as the server reads them: tensors, in dicts and tuples."""
        takes_list = detectors.takes_list(self.module)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            outputs = self.module(list(batch) if takes_list else batch, **self.forward_args)
        return plain(outputs[1] if takes_list and isinstance(outputs, tuple) else outputs)

    def check_arguments(self) -> None:
        if isinstance(self.module, torch.jit.ScriptModule):
            return
        signature = inspect.signature(self.module.forward)
        try:
            signature.bind(None, **self.forward_args)
        except TypeError as error:
            raise InputError(
                f"The model's forward{signature} cannot be called with a batch and FORWARD_ARGS: {error}.",
                """Give each further argument a constant, such as FORWARD_ARGS='{"return_loss": false}'.""",
            ) from None

    def at(self, size: tuple[int, int], own_size: tuple[int, int]) -> Any:
        """The outputs for one picture. If the size is at fault, the error names one that works."""
        try:
            return self(_noise(size))
        except Exception as error:
            said = explain(error)
            for other in dict.fromkeys([own_size, *((side, side) for side in _USUAL_SIDES)]):
                if other != size and self._takes(other):
                    raise InputError(
                        f"The model cannot take IMAGE_SIZE={size_text(size)}: {said}",
                        f"Use IMAGE_SIZE={size_text(other)}, which works.",
                    ) from error
            raise StepError(
                f"The model's code failed on a batch of shape {[1, 3, *size]}: {said}",
                "Its forward must take a batch of RGB pictures. Check IMAGE_SIZE and FORWARD_ARGS.",
            ) from error

    def _takes(self, size: tuple[int, int]) -> bool:
        try:
            self(_noise(size))
        except Exception:
            return False
        return True


def _noise(size: tuple[int, int]) -> Tensor:
    return torch.rand(1, 3, *size, generator=torch.Generator().manual_seed(0))


def tensors_in(outputs: Any) -> Iterator[Tensor]:
    if isinstance(outputs, Tensor):
        yield outputs
    elif isinstance(outputs, Mapping | tuple):
        for item in outputs.values() if isinstance(outputs, Mapping) else outputs:
            yield from tensors_in(item)


def scores_in(outputs: Any) -> Tensor | None:
    """The tensor that `serving.tasks` reads class scores from."""
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits", outputs.get("out", outputs))
    return next(tensors_in(outputs), None)


def _are_detections(outputs: Any) -> bool:
    first = outputs[0] if isinstance(outputs, tuple) and outputs else outputs
    return isinstance(first, Mapping) and {"boxes", "labels", "scores"} <= set(first)


def fitting_task(outputs: Any) -> Task:
    """The task that the outputs' form allows, other than raw."""
    if _are_detections(outputs):
        return "detection"
    scores = scores_in(outputs)
    if scores is None or not scores.is_floating_point() or scores.ndim < 2:
        return "raw"
    if scores[0].numel() == scores.shape[1]:
        return "classification"
    return "segmentation" if scores.ndim == 4 else "raw"


def likely_task(outputs: Any, module: nn.Module, size: tuple[int, int], name: str) -> Task:
    """Class scores and embeddings have the same form, so this is a guess. `name` is the factory's."""
    task, scores = fitting_task(outputs), scores_in(outputs)
    if task in ("detection", "raw") or scores is None:
        return task
    classes = scores.shape[1]
    if task == "segmentation":
        is_mask = tuple(scores.shape[2:]) == size and classes not in (1, 3)
        return task if is_mask or (isinstance(outputs, Mapping) and "out" in outputs) else "raw"
    if isinstance(outputs, Mapping) and "logits" in outputs:
        return task
    if (
        classes == 1
        or len(list(tensors_in(outputs))) > 1
        or abs(float(scores.norm()) - 1) < 1e-4 < abs(float(scores.sum()) - 1)
    ):
        return "raw"
    layers = [(key, value) for key, value in module.state_dict().items() if getattr(value, "ndim", 0) > 1]
    layer, weight = next(
        ((key, value) for key, value in reversed(layers) if len(value) == classes), ("", None)
    )
    words = f"{name} {getattr(module, 'original_name', type(module).__name__)} {layer}"
    if _CLASSIFIER_WORDS.search(words) and weight is not None:
        return task
    # Embeddings come from a pooled convolution, or have a width like 128 or 768.
    is_linear = not layers or (weight is not None and weight.ndim == 2)
    return task if is_linear and classes % 64 and not _EMBEDDING_WORDS.search(words) else "raw"
