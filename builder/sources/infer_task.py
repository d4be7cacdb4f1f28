"""Decides a model's task and class count, from the settings, its source, or else its outputs."""

from torch import Tensor

from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import detectors
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.runner import Runner
from torchcrate.serving import tasks
from torchcrate.serving.errors import ServingError
from torchcrate.serving.outputs import arrays_of
from torchcrate.serving.runtimes.pytorch.model import to_array
from torchcrate.serving.tasks.base import Clues, Outputs


def task_and_classes(
    draft: Draft, run: Runner, own_size: tuple[int, int], settings: ModelSettings
) -> tuple[str, int | None]:
    size, name = settings.image_size or own_size, settings.task or draft.task
    if name and name == draft.task and not run.forward_args and not settings.channels:
        if detectors.takes_list(draft.module) and tasks.named(name).has_classes:
            return name, detectors.class_count(draft.module)
        if draft.classes and size == own_size:
            return name, draft.classes
    try:
        outputs = arrays_of(run.at(size, own_size), "output", to_array)
    except ServingError as error:
        raise StepError(str(error)) from error
    fitting = next(each for each in tasks.TASKS if tasks.named(each).accepts(outputs))
    if name is None:
        name = fitting if settings.labels or draft.has_own_labels else _guess(fitting, outputs, draft, size)
    if not (task := tasks.named(name)).accepts(outputs):
        shapes = ", ".join(str(list(array.shape)) for array in outputs.values()) or "no tensor"
        raise InputError(
            f"TASK={name} needs {task.expects}, and the model returns {shapes}.", f"Use TASK={fitting}."
        )
    return name, task.class_count(outputs) or detectors.class_count(draft.module) or draft.classes


def _guess(fitting: str, outputs: Outputs, draft: Draft, size: tuple[int, int]) -> str:
    module, task = draft.module, tasks.named(fitting)
    layers = {
        key: tuple(t.shape) for key, t in module.state_dict().items() if isinstance(t, Tensor) and t.ndim > 1
    }
    clues = Clues(size, f"{draft.hint} {getattr(module, 'original_name', type(module).__name__)}", layers)
    name = fitting if task.is_likely(outputs, clues) else tasks.FALLBACK
    if task.has_scores:
        other = (
            f"TASK={tasks.FALLBACK} returns them as they are"
            if name == fitting
            else f"TASK={fitting} reads them as scores"
        )
        draft.notes.append(f"Judging by the model's outputs, the task is {name}; {other}.")
    return name
