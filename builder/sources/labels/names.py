"""What every form of label file comes down to: names, and perhaps an id for each."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

SYNSET = re.compile(r"n[0-9]{8}")
INDEX_HEADINGS = re.compile(
    r"(?:(?:class|label|category)[ _-]?)?(?:index|idx|id|number|num|no\.?|nr\.?)|#", re.I
)
NAME_HEADINGS = re.compile(
    r"(?:(?:class|label|category|display)[ _-]?)?names?|labels?|class(?:es)?|category|categories", re.I
)
FOLDER_HEADINGS = re.compile(r"folder|directory|wnid|synset(?:[ _-]?id)?", re.I)
PICTURE = re.compile(r"\S\.(?:jpe?g|png|bmp|tiff?|webp|gif|ppm|dcm)\b", re.I)
_NUMBER = re.compile(r"([0-9]{1,9})(?:[.,]0+)?")


class Unreadable(ValueError):
    pass


@dataclass(frozen=True)
class Labels:
    """`names`, `ids` and `folders` are in the file's order."""

    names: tuple[str, ...]
    ids: tuple[int, ...] | None = None
    # The training folder of each class, such as an ImageNet synset.
    folders: tuple[str, ...] | None = None
    # True where the file says that its order is that of the model's outputs, as `id2label` does.
    is_by_output: bool = False
    # The configuration that held the names, which may state more about the model.
    config: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.names:
            refuse("it holds no names")
        for index, name in zip(self.ids or range(len(self.names)), self.names, strict=True):
            if not name:
                refuse(f"class {index} has no name")
            if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", name):
                refuse(f"the name of class {index}, {name[:40]!r}, has a line break or control character")
        refuse_pictures(self.names)
        if self.folders and len(set(self.folders)) < len(self.folders):
            refuse("a folder or synset comes twice")

    def by_id(self) -> dict[int, str]:
        return dict(sorted(zip(self.ids or range(len(self.names)), self.names, strict=True)))

    def in_order(self) -> tuple[str, ...]:
        names = self.by_id()
        if (gap := next((index for index in range(len(names)) if index not in names), None)) is not None:
            refuse(f"no class has the index {gap}; indices count from 0, as the model's outputs do")
        return tuple(names.values())


def refuse(problem: str) -> NoReturn:
    raise Unreadable(problem)


def refuse_pictures(texts: Sequence[str]) -> None:
    pictures = [text for text in texts if PICTURE.search(text)]
    if 2 * len(pictures) > len(texts):
        refuse(f"it lists pictures ({pictures[0][:40]}), not classes")


def index_of(value: Any) -> int | None:
    match = _NUMBER.fullmatch(str(value).strip())
    return int(match[1]) if match else None


def are_shuffled_numbers(names: Sequence[str]) -> bool:
    """As numbered folders are, once they are sorted as text."""
    numbers = [number for name in names if (number := index_of(name)) is not None]
    return len(numbers) == len(names) and numbers != sorted(numbers)


def numbered(pairs: Sequence[tuple[Any, str]]) -> Labels:
    """From pairs of an id, as it was written, and a name."""
    names: dict[int, str] = {}
    for written, name in pairs:
        if (index := index_of(written)) is None:
            refuse(f"the index of {name!r} is {str(written)[:40]!r}, not a whole number")
        if index in names:
            refuse(f"{names[index]!r} and {name!r} both have the index {index}")
        names[index] = name
    return Labels(tuple(names.values()), tuple(names))


def heading_at(cells: Sequence[str], pattern: re.Pattern[str]) -> int | None:
    """With both `label` and `name`, the label is usually a code. So is `name` beside `display_name`."""
    matches = {column: cell.lower() for column, cell in enumerate(cells) if pattern.fullmatch(cell)}
    return max(matches, key=lambda at: ("name" in matches[at], "display" in matches[at]), default=None)


def loosely(name: str) -> str:
    return re.sub(r"[\s_/-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()
