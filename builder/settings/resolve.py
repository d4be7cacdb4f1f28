"""Settings from flags, then the environment, then `torchcrate.yaml`, then their defaults."""

import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError, did_you_mean
from torchcrate.builder.nesting import written_size
from torchcrate.builder.process import redact
from torchcrate.builder.settings import Settings
from torchcrate.builder.settings.fields import PREFIXED, Group
from torchcrate.builder.settings.file import read_settings_file, refuse_oversized
from torchcrate.builder.settings.server_env import conceal

DEFAULT_FILE = Path("torchcrate.yaml")
GROUPS: dict[str, type[Group]] = {
    name: kind for name, kind in get_type_hints(Settings).items() if name not in ("typed", "config")
}
MATRIX = ("model", "image_size", "batch_size", "precision", "device", "format", "runtime")
MAX_VARIANTS = 1024
# Each variant holds its own copy of the settings.
_MAX_MATRIX_SIZE = 16 << 20
_SHOWN = 500
_ALIASES = {"model_name": "model"}


@dataclass(frozen=True)
class Given:
    value: Any
    origin: str
    from_file: bool = False

    @property
    def text(self) -> str:
        if isinstance(self.value, list | tuple):
            return ",".join(map(str, self.value))
        return json.dumps(self.value, default=str) if isinstance(self.value, dict) else str(self.value)

    def shown(self, key: str) -> str:
        text = redact(conceal(self.text) if key == "server_env" else self.text)
        return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."


@cache
def fields_of(*groups: str) -> dict[str, FieldInfo]:
    return {info.alias or name: info for group in groups for name, info in GROUPS[group].model_fields.items()}


def resolve(
    groups: Iterable[str],
    flags: Mapping[str, Any],
    environment: Mapping[str, str],
    file: Path | None,
    only: Sequence[str] | None = None,
) -> list[Settings]:
    """One `Settings` per variant. What lies outside `groups` or `only` keeps its default."""
    groups = list(groups)
    in_file = _from_file(file) if file else {}
    given: dict[str, Given] = {}
    for key, info in fields_of(*groups).items():
        if only is not None and key not in only:
            continue
        candidates = [
            Given(flags.get(key), f"--{key.replace('_', '-')}"),
            *_from_environment(key, info, environment),
            Given(in_file.get(key), str(file), from_file=True),
        ]
        present = [found for found in map(_trimmed, candidates) if found.value not in (None, "")]
        if not present:
            continue
        given[key] = winner = present[0]
        progress.note("%s=%s (%s)", key.upper(), winner.shown(key), winner.origin)
        if winner.origin == "variable" and present[-1].from_file and present[-1].text != winner.text:
            progress.warn(
                "The variable %s overrides `%s: %s` in %s.", key.upper(), key, present[-1].shown(key), file
            )
    variants = {}
    for combination in _combinations(given):
        settings = _validated(groups, combination)
        variants[repr(settings.model)] = replace(settings, config=file)
    return list(variants.values())


def from_keywords(keywords: Mapping[str, Any]) -> Settings:
    """For the Python API: keyword arguments alone, with no file, environment or matrix."""
    _refuse_unknown(keywords, "argument")
    for key, value in keywords.items():
        refuse_oversized(f"The argument {key}", written_size(value))
    return _validated(GROUPS, {k: Given(v, "argument") for k, v in keywords.items() if v is not None})


def _trimmed(given: Given) -> Given:
    return replace(given, value=given.value.strip()) if isinstance(given.value, str) else given


def _from_environment(key: str, info: FieldInfo, environment: Mapping[str, str]) -> Iterator[Given]:
    names = [key.upper(), *(alias.upper() for alias, target in _ALIASES.items() if target == key)]
    for name in names:
        # TORCHCRATE_DEVICE is the server's: it says where a model runs, not what is built.
        if key != "device":
            yield Given(environment.get(f"TORCHCRATE_{name}"), f"variable TORCHCRATE_{name}")
    # The Makefile lists its arguments, which tells them from what the shell happens to export.
    make_arguments = environment.get("TORCHCRATE_MAKE_ARGUMENTS", "").split()
    for name in names:
        if name in make_arguments:
            yield Given(environment.get(name), "make argument")
        elif info.json_schema_extra != PREFIXED:
            yield Given(environment.get(name), "variable")


def _from_file(file: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for written, value in read_settings_file(file).items():
        key = written.strip().lower().replace("-", "_")
        key = _ALIASES.get(key, key)
        if key in values:
            raise InputError(f"{file} sets {key} twice.", "Remove one of the two.")
        values[key] = value
    _refuse_unknown(values, f"key in {file}")
    return values


def _refuse_unknown(keys: Iterable[str], what: str) -> None:
    known = fields_of(*GROUPS)
    problems = [f"Unknown {what}: {key}. {did_you_mean(key, known)}" for key in keys if key not in known]
    if problems:
        raise InputError("\n".join(problems), "`torchcrate deploy --help` lists every setting.")


def _combinations(given: dict[str, Given]) -> Iterator[dict[str, Given]]:
    axes = {key: _alternatives(key, given[key]) for key in MATRIX if key in given}
    count = math.prod(map(len, axes.values()))
    remedy = "Give fewer values, or split them over several runs."
    if count > MAX_VARIANTS:
        sides = " x ".join(f"{len(values)} {key.upper()}" for key, values in axes.items() if len(values) > 1)
        raise InputError(
            f"The matrix has {count} variants ({sides}), and the limit is {MAX_VARIANTS}.", remedy
        )
    if count * written_size([found.value for found in given.values()]) > _MAX_MATRIX_SIZE:
        raise InputError(
            f"The settings of {count} variants are larger than the limit of {_MAX_MATRIX_SIZE >> 20} MiB.",
            remedy,
        )
    for chosen in itertools.product(*axes.values()):
        yield given | dict(zip(axes, chosen, strict=True))


def _alternatives(key: str, given: Given) -> list[Given]:
    values = given.value
    if isinstance(values, str):
        # A comma may also be part of a file's path. Unlike Path.is_file, this takes a name of any length.
        is_path = key == "model" and "," in values and os.path.isfile(values.rsplit(":", 1)[0])  # noqa: PTH113
        values = [values] if is_path else [part for part in values.split(",") if part.strip()]
    if not isinstance(values, list) or not values:
        return [given]
    alternatives = (_trimmed(replace(given, value=value)) for value in values)
    return list({repr(each.value): each for each in alternatives}.values())


def _validated(groups: Iterable[str], given: dict[str, Given]) -> Settings:
    built: dict[str, Any] = {}
    problems: dict[str, None] = {}
    for group in groups:
        try:
            built[group] = GROUPS[group](**{k: given[k].value for k in fields_of(group) if k in given})
        except ValidationError as invalid:
            for error in invalid.errors():
                remedy = error["msg"].removeprefix("Value error, ")
                found = given.get(key := str(error["loc"][0]) if error["loc"] else "")
                setting = f"{key.upper()}={found.shown(key)!r} ({found.origin}): " if found else ""
                problems[setting + remedy] = None
    if problems:
        raise InputError("\n".join(problems))
    typed = tuple(f"{key.upper()}={found.text}" for key, found in given.items() if not found.from_file)
    return Settings(**built, typed=typed)
