"""Reading a matrix of settings as the things to compare."""

import importlib.util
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


def formats_of(asked: Sequence[str]) -> tuple[str, ...]:
    """Those that the runtimes `asked` for can run; with none, all."""
    return tuple(format for format in FORMATS if not asked or {*asked} & {*runtimes.names_for(format)})


def computing_in(precision: str, formats: Sequence[str]) -> Sequence[str]:
    """The same formats, with those first whose usual runtime has the precision."""
    return sorted(formats, key=lambda format: precision not in runtimes.for_format(format).precisions)


def runtimes_of(format: str, asked: Sequence[str]) -> list[str | None]:
    """Those `asked` for that run the format, or else all that are installed. None is its usual one."""
    usual, *others = able = runtimes.names_for(format)
    installed = [name for name in others if all(map(importlib.util.find_spec, runtimes.named(name).packages))]
    names = [name for name in able if name in asked] or [usual, *installed]
    return [None if name == usual else name for name in names]


def title(format: str, runtime: str | None) -> str:
    return f"{format} on {runtime}" if runtime else format


def to_type(settings: Settings, to: Settings, *keys: str) -> dict[str, str]:
    """What to type to build `to`: its `keys`, and whatever else differs from `settings`."""
    old, new = settings.model, to.model
    implied = [key for key in ("device", "method") if getattr(new, key) != getattr(old, key)]
    found = {key: str(getattr(new, key)) for key in (*keys, *implied)}
    if new.runtime or old.runtime:
        found["runtime"] = new.runtime or runtimes.names_for(new.format)[0]
    return found


def in_format(settings: Settings, format: str, **changes: Any) -> Settings:
    """With what the format implies: it may have no such METHOD, and its runtime no such DEVICE.

    A runtime's GPU build is not installed here, so only its CPU one can be measured and advised.
    """
    model = settings.model
    if model.method not in formats.named(format).method_choices:
        changes["method"] = "auto"
    changes.setdefault("runtime", model.runtime if model.runtime in runtimes.names_for(format) else None)
    if model.device not in (devices := runtimes.for_format(format, changes["runtime"]).devices):
        changes["device"] = devices[0]
    return replace(settings, model=settings.model.model_copy(update={"format": format, **changes}))
