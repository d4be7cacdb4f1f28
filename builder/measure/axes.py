"""Reading a matrix of settings as the things to compare."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchcrate.builder.settings import Settings
from torchcrate.serving import backends

FORMATS = tuple(sorted(backends.FORMATS, key=lambda name: name != "torchscript"))  # the default first


def chosen(variants: Sequence[Settings], key: str) -> tuple[Any, ...]:
    """The values that the user asked for. A single one in the file is today's choice, and limits nothing."""
    values = tuple(dict.fromkeys(getattr(settings.model, key) for settings in variants))
    typed = any(item.startswith(f"{key.upper()}=") for item in variants[0].typed)
    return values if typed or len(values) > 1 else ()


def apart_from(variants: Sequence[Settings], *keys: str) -> list[Settings]:
    """The first of each set of variants that differ only in `keys`."""
    firsts: dict[str, Settings] = {}
    for settings in variants:
        firsts.setdefault(repr([item for item in settings.model if item[0] not in keys]), settings)
    return list(firsts.values())


def in_format(settings: Settings, format: str, **changes: Any) -> Settings:
    """With what the format implies: METHOD is TorchScript's alone, and ONNX runs on the CPU."""
    if format != "torchscript":
        changes["method"] = "auto"
    if format == "onnx":
        changes["device"] = "cpu"
    return replace(settings, model=settings.model.model_copy(update={"format": format, **changes}))
