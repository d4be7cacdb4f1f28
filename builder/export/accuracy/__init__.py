"""The accuracy gate: agreeing with itself does not show that a model has the right recipe or label order."""

import pkgutil
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torchcrate import __version__
from torchcrate.builder import cache, progress, worker
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.export.types import Export
from torchcrate.builder.settings.gate import GateSettings
from torchcrate.serving import tasks
from torchcrate.serving.folder import ModelInfo

if TYPE_CHECKING:
    from torchcrate.builder.export.accuracy.base import Metric

# By the names that tasks give as their `metric`.
METRICS = {
    "top-1": f"{__name__}.top1:Top1",
    "mAP": f"{__name__}.box_map:BoxMap",
    "mIoU": f"{__name__}.mean_iou:MeanIou",
    "multi-label mAP": f"{__name__}.multilabel_map:MultilabelMap",
}
_CLASSES_SHOWN = 30


def gate(export: Export, settings: GateSettings) -> dict[str, Any] | None:
    """Measure the task's metric on VALIDATE, if it is set. Raises StepError below MIN_ACCURACY."""
    if (root := settings.validate_folder) is None:
        return None
    name, kind = _metric_of(export.folder.info)
    metric, minimum = kind(root, export.folder.info), settings.min_accuracy
    found = {"metric": name, **_measured(export, metric), "minimum": minimum}
    progress.note("Accuracy: %s\n%s", describe(found), _table(found["classes"], metric))
    if minimum is not None and not found["accuracy"] >= minimum:
        raise StepError(
            f"The accuracy on {root} is {describe(found)}, below MIN_ACCURACY={minimum:g}. "
            "Nothing was tagged or pushed.",
            "Check the order of LABELS, and that IMAGE_SIZE, RESIZE, MEAN and STD match your training.",
        )
    return found


def describe(accuracy: dict[str, Any]) -> str:
    """The gate's result in a few words. A report of version 0.1.0 names no metric, and has `correct`."""
    stage = {"included": " after postprocess", "left out": " before postprocess"}.get(
        accuracy.get("postprocess", ""), ""
    )
    if (before := accuracy.get("before_postprocess")) is not None:
        stage += f", and {before:.1%} before it"
    if accuracy.get("correct") is not None:
        return f"{accuracy['accuracy']:.1%} ({accuracy['correct']} of {accuracy['total']}){stage}"
    return f"{accuracy['accuracy']:.1%} ({accuracy['metric']} on {accuracy['total']} pictures){stage}"


def _metric_of(info: ModelInfo) -> tuple[str, type["Metric"]]:
    if (name := tasks.named(info.task).metric) is None:
        measured = ", ".join(task for task in tasks.TASKS if tasks.named(task).metric)
        raise InputError(
            f"VALIDATE cannot measure this model: its task, {info.task}, has no accuracy metric.",
            f"Leave VALIDATE out, or set TASK if the model is one of these: {measured}.",
        )
    kind: type[Metric] = pkgutil.resolve_name(METRICS[name])
    if kind.library and not find_spec(kind.library):
        raise InputError(
            f"VALIDATE measures {name} with {kind.library}, which is not installed.",
            "Install it: pip install 'torchcrate[accuracy]'",
        )
    return name, kind


def _measured(export: Export, metric: "Metric") -> dict[str, Any]:
    folder = export.folder
    # The export's place in the cache stands for the preprocessing code too.
    key = cache.key_of(
        __version__,
        str(folder.path),
        folder.info.to_json(),
        [cache.file_sha256(file) for file in (folder.model_file, *metric.pictures)],
        metric.truth(),
    )
    # Hooks can consult anything, so they are measured on every run.
    if folder.info.hooks or (measured := cache.recall("accuracy", key)) is None:
        with progress.step(f"Measuring the accuracy on {len(metric.pictures)} pictures"):
            measured = worker.call(
                f"{__name__}.run:measure", folder.path, metric, **export.packages.environment
            )
        cache.remember("accuracy", key, measured)
    if measured["warning"]:
        at, warning = measured["warning"]
        progress.warn("VALIDATE: %s: %s", metric.pictures[at], warning)
    if (at := measured["result"].pop("unread", None)) is not None:
        progress.warn(
            "VALIDATE: the accuracy is that of the answer before postprocess. The hook ran on every picture, "
            "but its result for %s lacks the form of the task's answer, so its decisions are not measured.",
            metric.pictures[at],
        )
    return {"correct": None, **measured["result"], "total": len(metric.pictures)}


def _table(classes: list[dict[str, Any]], metric: "Metric") -> str:
    """Worst first."""
    shown = sorted(classes, key=lambda each: each["accuracy"])[:_CLASSES_SHOWN]
    width = max(len(each["label"]) for each in shown)
    lines = [f"  {each['label']:{width}}  {each['accuracy']:>6.1%}  {metric.remark(each)}" for each in shown]
    if len(classes) > len(shown):
        lines.append(f"  and {len(classes) - len(shown)} classes that did no worse")
    return "\n".join(lines)
