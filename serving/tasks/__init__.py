"""The registry of tasks. A task turns a model's outputs into the answer that clients get."""

import pkgutil
from functools import cache
from typing import TYPE_CHECKING

from torchcrate.serving.errors import FolderError

if TYPE_CHECKING:
    from torchcrate.serving.tasks.base import Task

# Where no task is given, the first one that accepts the model's outputs is the candidate.
TASKS = {
    "detection": "torchcrate.serving.tasks.detection:Detection",
    "classification": "torchcrate.serving.tasks.classification:Classification",
    "segmentation": "torchcrate.serving.tasks.segmentation:Segmentation",
    "raw": "torchcrate.serving.tasks.raw:Raw",
    # These follow the fallback, so they are never guessed: their outputs look like those of other tasks.
    "multilabel": "torchcrate.serving.tasks.multilabel:Multilabel",
    "embedding": "torchcrate.serving.tasks.embedding:Embedding",
    "image": "torchcrate.serving.tasks.image:ImageToImage",
}
FALLBACK = "raw"  # it accepts any outputs
ALIASES = {
    "classifier": "classification",
    "detector": "detection",
    "segmenter": "segmentation",
}


@cache
def named(name: str) -> "Task":
    if name not in TASKS:
        raise FolderError(f"The task {name!r} is none of {', '.join(TASKS)}. Upgrade torchcrate.")
    task: Task = pkgutil.resolve_name(TASKS[name])()
    return task
