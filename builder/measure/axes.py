"""Reading a matrix of settings as the things to compare."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchcrate.builder.export import formats
from torchcrate.builder.settings import Settings
from torchcrate.serving import runtimes

FORMATS = runtimes.formats()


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
    """With what the format implies: it may have no such METHOD, and its runtime no such DEVICE."""
    model = settings.model
    if model.method not in formats.named(format).method_choices:
        changes["method"] = "auto"
    changes["runtime"] = model.runtime if model.runtime in runtimes.names_for(format) else None
    if model.device not in (devices := runtimes.for_format(format, changes["runtime"]).devices):
        changes["device"] = devices[0]
    return replace(settings, model=settings.model.model_copy(update={"format": format, **changes}))
