"""Finds the size, normalisation, pooling, task and classes among what a trainer saved."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torchcrate.builder.errors import InputError
from torchcrate.builder.sources.labels import labels_from
from torchcrate.builder.sources.labels.names import are_shuffled_numbers

# Where trainers keep their settings. Other places, such as `mixup` or `metrics`, reuse the same words.
_SECTIONS = re.compile(
    r"(?:train(?:ing)?_|init_)?args|opts?|options|(?:datamodule_)?hyper_parameters|hparams|(?:\w+_)?(?:config|cfg)|settings|params"
    r"|data|dataset|datamodule|data_preprocessor|model|input|meta|metadata|val|eval|test"
    r"|preprocess(?:ing)?|transforms?|normali[sz](?:e|ation)|norm"
)
_MAX_DEPTH = 4
_MAX_SECTIONS = 200
# For each fact, its usual keys. The first that a section has counts.
_KEYS = {
    "image_size": (
        *("val_crop_size", "crop_size", "input_size", "img_size", "image_size", "imgsz", "im_size"),
        "input_shape",
    ),
    "resize": ("val_resize_size", "resize_size"),
    "crop_pct": ("crop_pct",),
    "crop_mode": ("crop_mode",),
    "interpolation": ("interpolation",),
    "mean": ("mean", "image_mean", "img_mean", "norm_mean", "pixel_mean", "normalize_mean"),
    "std": ("std", "image_std", "img_std", "norm_std", "pixel_std", "normalize_std"),
    "in_chans": ("in_chans", "in_channels", "input_channels"),
    "pooling": ("gp", "global_pool", "pooling", "pool_type", "pool"),
    "multi_label": ("problem_type", "multi_label", "multilabel", "is_multilabel", "task", "task_type"),
}
_CHANNEL_KEYS = ("channel_order", "color_space", "input_format", "format", "to_rgb", "bgr_to_rgb")
_WORDS = {
    "crop_mode": ("center", "squash", "border"),
    "interpolation": ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"),
    "pooling": ("avg", "max", "avgmax", "catavgmax", "token", "map"),
}
_CLASS_KEYS = (
    "class_to_idx",
    "idx_to_class",
    "id2label",
    "label2id",
    "classes",
    "class_names",
    "label_names",
    "labels",
)


@dataclass(frozen=True)
class Statement:
    value: Any
    where: str  # such as "args.mean in last.ckpt"


@dataclass
class Stated:
    facts: dict[str, list[Statement]] = field(default_factory=dict)
    # Every section that was found, by its dotted path, for sources that know a trainer's own words.
    sections: list[tuple[str, Mapping[str, Any]]] = field(default_factory=list)

    def add(self, content: Any, file: str) -> None:
        for count, (path, section) in enumerate(_sections(content, "", 0)):
            if count == _MAX_SECTIONS:
                break
            self.sections.append((path.removesuffix("."), section))
            for fact, key, value in _facts(section, is_top=not path):
                self.facts.setdefault(fact, []).append(Statement(value, f"{path}{key} in {file}"))
            # A checkpoint's `labels` may be those of its last batch.
            for key in _CLASS_KEYS if file == "config.json" else _CLASS_KEYS[:-1]:
                self.add_classes(section.get(key), f"{path}{key} in {file}")

    def add_classes(self, value: Any, where: str) -> None:
        with suppress(ValueError):
            statement = Statement(labels_from(value), where)
            self.facts.setdefault("classes", []).append(statement)

    def get(self, fact: str, remedy: str) -> Statement | None:
        """Refuses statements that disagree, with `remedy`."""
        if not (statements := self.facts.get(fact)):
            return None
        first = statements[0]
        for other in statements[1:]:
            if other.value != first.value:
                raise InputError(
                    f"{first.where} says {shown(first.value)}, and {other.where} says {shown(other.value)}.",
                    remedy,
                )
        return first

    def classes(self, is_settled: bool) -> tuple[str, ...] | None:
        """The first list. Another may have other words for the classes, but not another order.

        `is_settled` says that the user gave the names.
        """
        if not (lists := self.facts.get("classes")):
            return None
        # Beside folders that sort as 1, 10, 2, a list of names could be in either order.
        first = next((each for each in lists if are_shuffled_numbers(each.value)), lists[0])
        for other in lists:
            if other.value != first.value and sorted(other.value) == sorted(first.value):
                if is_settled:
                    return None
                raise InputError(
                    f"The classes are saved in different orders: {shown(first.value[:5])} ({first.where}), "
                    f"and {shown(other.value[:5])} ({other.where}).",
                    "Give the right order with LABELS.",
                )
        return tuple(first.value)

    def section(self, name: str) -> Mapping[str, Any]:
        """The values of the sections with this path. The checkpoint's come first, and so count."""
        return {k: v for path, each in reversed(self.sections) if path == name for k, v in each.items()}


def shown(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(shown, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def plain(value: Any) -> Any:
    """A Namespace's attributes, and the content of OmegaConf's containers."""
    attributes = getattr(value, "__dict__", None)
    if isinstance(value, Mapping | type) or attributes is None or _is_tensor(value):
        return value
    if hasattr(value, "state_dict"):
        return value
    return next((attributes[key] for key in ("_content", "_val") if key in attributes), attributes)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "tolist")


def _sections(content: Any, path: str, depth: int) -> Iterator[tuple[str, dict[str, Any]]]:
    if depth > _MAX_DEPTH or not isinstance(content := plain(content), Mapping):
        return
    section = {key.lower(): plain(value) for key, value in content.items() if isinstance(key, str)}
    # `model` is a section in a configuration, and the weights at the top of a checkpoint.
    if path and any("." in key and _is_tensor(value) for key, value in content.items() if type(key) is str):
        return
    yield path, section
    for key, value in section.items():
        if _SECTIONS.fullmatch(key):
            yield from _sections(value, f"{path}{key}.", depth + 1)


def _facts(section: Mapping[str, Any], is_top: bool) -> Iterator[tuple[str, str, Any]]:
    # In a flat state dict, `mean` is one of the model's own buffers.
    is_weights = is_top and any(key.endswith((".weight", ".bias")) for key in section)
    for fact, keys in _KEYS.items():
        for key in keys:
            written = section.get(key)
            # Beside `epoch`, a lone number called `mean` is as likely a metric.
            is_lone = not isinstance(written, list | tuple) and len(_numbers(written)) < 3
            if is_top and key in ("mean", "std") and (is_weights or is_lone):
                continue
            if (value := _value(fact, written)) is not None:
                yield fact, key, value
                break
    for key in _CHANNEL_KEYS:
        # OpenMMLab reads pictures as BGR, and says beside the mean whether it turns them round.
        is_kept = key.endswith("to_rgb") and "mean" in section and _word(section.get(key)) == "false"
        if is_kept or _word(section.get(key)) == "bgr":
            yield "channels", key, "bgr"
    size = _numbers(section.get("input_size"))
    if len(size) == 3 and size[0] == 1:
        yield "in_chans", "input_size", 1


def _word(written: Any) -> str:
    return str(written).lower() if isinstance(written, str | bool) else ""


def _value(fact: str, written: Any) -> Any:
    """In one spelling, so that statements compare. None for a value that states nothing."""
    word = _word(written)
    if fact in _WORDS:
        word = {"mean": "avg", "average": "avg"}.get(word, word)
        return word if word in _WORDS[fact] else None
    if fact == "multi_label":
        word = re.sub(r"[\s_-]|classification", "", word)
        return {"true": True, "multilabel": True, "false": False, "singlelabel": False}.get(word)
    numbers = _numbers(written)
    if fact in ("mean", "std"):
        return tuple(round(n, 6) for n in numbers) * (3 // len(numbers)) if len(numbers) in (1, 3) else None
    if not numbers or min(numbers) <= 0:
        return None
    if fact == "crop_pct":
        return numbers[0]
    if fact == "in_chans":
        return int(numbers[0]) if numbers[0] in (1, 3) else None
    if len(numbers) > 2:
        numbers = numbers[-2:] if numbers[-3] <= 4 else numbers[-3:-1]
    return int(numbers[0]), int(numbers[-1])


def _numbers(written: Any) -> tuple[float, ...]:
    """Numbers in YAML are text here."""
    if _is_tensor(written) and math.prod(written.shape) <= 4:
        written = written.reshape(-1).tolist()
    items = [plain(item) for item in written[:5]] if isinstance(written, list | tuple) else [written]
    if any(type(item) not in (int, float, str) for item in items):
        return ()
    try:
        numbers = tuple(float(item) for item in items)
    except (ValueError, OverflowError):
        return ()
    return numbers if all(abs(number) < 1e9 for number in numbers) else ()
