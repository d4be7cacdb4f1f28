"""Which of Ultralytics' models are served. Many others run as detectors, and would answer wrongly."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchcrate.builder.errors import InputError
from torchcrate.serving import tasks

TASKS = {"detect": "detection", "classify": "classification"}
# A bare YOLO object gets its own advice when it is loaded.
_CLASSES = {"DetectionModel", "YOLOv10DetectionModel", "ClassificationModel", "YOLO"}
_HEADS = {"Detect", "v10Detect", "Classify"}
# By a part of the class, head or task's name. The first that matches counts.
_NAMES = {
    "yoloe": "YOLOE",
    "world": "YOLO-World",
    "rtdetr": "RT-DETR",
    "semantic": "semantic segmentation",
    "segment": "segment",
    "pose": "pose",
    "obb": "obb",
    "depth": "depth",
}


def check_class(path: Path, name: str) -> None:
    if name not in _CLASSES:
        raise _refusal(path, name)


def check_model(path: Path, task: str, head: str | None, channels: int) -> None:
    if head is not None and head not in _HEADS:
        raise _refusal(path, head)
    if task not in TASKS:
        raise _refusal(path, task)
    if channels != 3:
        raise _refusal(path, f"{channels}-channel")


def check_export(path: Path, metadata: Mapping[str, Any]) -> None:
    if missing := {"task", "imgsz", "names"} - metadata.keys():
        raise InputError(
            f"{path} comes from Ultralytics, and does not state its {min(missing)}.",
            "Export it again with a current Ultralytics, or give the checkpoint as MODEL.",
        )
    # Older files do not name their head. Their description names the architecture first.
    architecture = str(metadata.get("description", "")).partition(" model")[0]
    head = metadata.get("head") or (architecture if _name_in(architecture) else None)
    check_model(path, metadata["task"], head, int(metadata.get("channels", 3)))


def _name_in(text: str) -> str | None:
    return next((name for part, name in _NAMES.items() if part in text.lower()), None)


def _refusal(path: Path, kind: str) -> InputError:
    return InputError(
        f"{path} is an Ultralytics {_name_in(kind) or kind} model. "
        "Of its kinds, torchcrate serves YOLO's detect and classify, for RGB pictures.",
        f"To get its tensors as they are, give the file from `yolo export format=torchscript` as MODEL, "
        f"with TASK={tasks.FALLBACK} and its recipe.",
    )
