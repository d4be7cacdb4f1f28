"""Parsers shared by the settings. Each takes text from a flag or variable, or a Python value.

A parser raises ValueError with the remedy; `resolve` adds the setting, the value and where it came from.
"""

import json
import math
import re
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from torchcrate.builder.nesting import MAX_DEPTH, written_size

MAX_SIDE = 4096


class Group(BaseModel):
    """Related settings. The field `image_size` is `--image-size`, `IMAGE_SIZE` and `image_size:`.

    A field's `description` is its help. `json_schema_extra=PREFIXED` marks a name too common to read from
    the bare environment: it comes from a flag, the file, a make argument or `TORCHCRATE_<NAME>`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, protected_namespaces=())


PREFIXED: dict[str, Any] = {"prefixed": True}


def whole(low: int, high: int) -> BeforeValidator:
    def parse(value: object) -> int:
        text = str(value).strip()
        if not re.fullmatch(r"\+?[0-9]{1,12}", text) or not low <= int(text) <= high:
            raise ValueError(f"Give a whole number from {low} to {high}.")
        return int(text)

    return BeforeValidator(parse)


def matching(pattern: str, remedy: str) -> BeforeValidator:
    def parse(value: object) -> str:
        if not isinstance(value, str | int) or not re.fullmatch(pattern, str(value).strip(), re.ASCII):
            raise ValueError(remedy)
        return str(value).strip()

    return BeforeValidator(parse)


def choice(*options: str, **aliases: str) -> BeforeValidator:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        word = aliases.get(word, word)
        if word not in options:
            raise ValueError(f"Choose one of {', '.join(options)}.")
        return word

    return BeforeValidator(parse)


def is_on(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("Give 1 or 0 (or true or false).")
    return word in ("1", "true", "yes", "on")


def _size(value: object) -> tuple[int, int]:
    parts = value if isinstance(value, tuple | list) else re.split("[xX×]", str(value))
    sides = [str(part).strip() for part in parts]
    if len(sides) not in (1, 2) or not all(
        re.fullmatch("[0-9]{1,9}", side) and 1 <= int(side) <= MAX_SIDE for side in sides
    ):
        raise ValueError(f"Give a whole number of pixels from 1 to {MAX_SIDE}, such as 224, or HxW.")
    return int(sides[0]), int(sides[-1])


def _channels(value: object) -> tuple[float, float, float]:
    remedy = "Give one number, or one for each of three channels, such as 0.485,0.456,0.406."
    parts = value if isinstance(value, tuple | list) else re.split(r"[,;\s]+", str(value).strip("[]() "))
    try:
        numbers = [float(part) for part in parts]
    except (TypeError, ValueError):
        raise ValueError(remedy) from None
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise ValueError(remedy)
    red, green, blue = numbers * (3 // len(numbers))
    return red, green, blue


def _json_object(value: object) -> dict[str, Any]:
    remedy = """Give a JSON object, such as '{"num_classes": 10}'."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else json.loads(json.dumps(value))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"It is not JSON ({error}). {remedy}") from None
    if not isinstance(parsed, dict):
        raise ValueError(remedy)
    if written_size(parsed) == math.inf:
        raise ValueError(f"It is nested more than {MAX_DEPTH} deep. {remedy}")
    return parsed


def _path(value: object) -> Path:
    if not isinstance(value, str | Path) or "\0" in str(value):
        raise ValueError("Give one path.")
    try:
        path = Path(value).expanduser()
        path.exists()
    except (RuntimeError, OSError) as error:
        raise ValueError(f"The path cannot be used ({error}).") from None
    return path


def _file(value: object) -> Path:
    if not (path := _path(value)).is_file():
        raise ValueError(f"There is no such file (looked for {path.absolute()}). Check the path.")
    return path


def _folder(value: object) -> Path:
    if not (path := _path(value)).is_dir():
        raise ValueError(f"There is no such folder (looked for {path.absolute()}). Check the path.")
    return path


def _share(value: object) -> float:
    text = str(value).strip()
    try:
        share = float(Decimal(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    except (InvalidOperation, ArithmeticError):
        share = -1
    if not 0 <= share <= 1:
        raise ValueError("Give a number from 0 to 1, such as 0.9, or a percentage, such as 90%.")
    return share


def size_text(size: tuple[int, int]) -> str:
    return str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"


Switch = Annotated[bool, BeforeValidator(is_on)]
Size = Annotated[tuple[int, int], BeforeValidator(_size)]
Channels = Annotated[tuple[float, float, float], BeforeValidator(_channels)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_json_object)]
AnyPath = Annotated[Path, BeforeValidator(_path)]
ExistingFile = Annotated[Path, BeforeValidator(_file)]
ExistingFolder = Annotated[Path, BeforeValidator(_folder)]
Share = Annotated[float, BeforeValidator(_share)]
Line = Annotated[str, matching(r"[^\x00-\x1f\x7f]+", "Give one line of text.")]
