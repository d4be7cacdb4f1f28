"""Class names from a file: text, CSV or JSON, as editors and spreadsheets save them."""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from torchcrate.builder.errors import InputError
from torchcrate.builder.nesting import MAX_DEPTH, written_size
from torchcrate.builder.text import MAX_TEXT_BYTES, read_text

_MAX_CELLS = 10_000_000
_FORMS = "Write one name a line, or CSV with the columns index and name, or a JSON list or map."
_ONLY_NUMBERS = (
    "it holds only numbers, so its column of names is missing or empty; "
    "if numbers are the names, put the heading name above them"
)
_INDEX_HEADINGS = re.compile(
    r"(?:(?:class|label|category)[ _-]?)?(?:index|idx|id|number|num|no\.?|nr\.?)|#", re.I
)
_NAME_HEADINGS = re.compile(
    r"(?:(?:class|label|category|display)[ _-]?)?names?|labels?|class(?:es)?|category|categories", re.I
)
_NUMBER = re.compile(r"([0-9]{1,9})(?:[.,]0+)?")
# A comma between digits, with another separator after them, is a decimal or thousands mark.
_AFTER_INDEX = re.compile(r' *"?[0-9]+"? *([\t;|]|,(?![0-9,.]+"? *[\t;|]))')
_NUMBERED_LINE = re.compile(r"([0-9]{1,9})(?:\s*[:=]\s*|[.)]?\s+)(\S.*)")
_WRAPPERS = (
    "id2label",
    "idx_to_class",
    "label2id",
    "class_to_idx",
    "labels",
    "classes",
    "names",
    "categories",
)

Line = tuple[int, list[str]]


class _Unreadable(ValueError):
    pass


def read_labels(path: Path) -> tuple[str, ...]:
    text = read_text(path).replace("\ufeff", "")
    suffix = path.suffix.lower()
    try:
        if suffix == ".json" or re.match(r'\s*(\{|\[\s*["\'\[{\]])', text):
            return labels_from(_json(text))
        return _checked(_from_lines(text, is_table=suffix in (".csv", ".tsv")))
    except (_Unreadable, csv.Error) as error:
        raise InputError(f"LABELS={path}: {error}.", _FORMS) from None


def labels_from(value: Any) -> tuple[str, ...]:
    """From a list, or a map in either direction. Raises ValueError."""
    if written_size(value) > MAX_TEXT_BYTES:
        _refuse(f"it is nested more than {MAX_DEPTH} deep, or larger than {MAX_TEXT_BYTES >> 20} MiB")
    return _from_value(value)


def _from_value(value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):
        if wrapper := next((key for key in _WRAPPERS if isinstance(value.get(key), list | dict)), None):
            return _from_value(value[wrapper])
        # Classes may be called 1, 2, 3: a JSON number is an index before a key is.
        is_reversed = all(type(index) is int for index in value.values()) and not any(
            type(key) is int for key in value
        )
        if not is_reversed and all(_index(key) is not None for key in value):
            return _checked(_in_order([(key, _name(name)) for key, name in value.items()]))
        return _checked(_in_order([(index, _name(name)) for name, index in value.items()]))
    if not isinstance(value, list | tuple):
        _refuse("it holds neither a list nor a map")
    if value and all(isinstance(item, dict) for item in value):
        return _checked(_from_records(value))
    return _checked([_name(item) for item in value])


def _refuse(problem: str) -> NoReturn:
    raise _Unreadable(problem)


def _json(text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if key in seen:
                _refuse(f"the key {key!r} comes twice")
            seen[key] = value
        return seen

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except _Unreadable:
        raise
    except (ValueError, RecursionError) as error:
        _refuse(f"it is not valid JSON ({error})")


def _name(value: Any) -> str:
    # Keras writes ImageNet's classes as [WordNet ID, name].
    if isinstance(value, list) and len(value) == 2 and re.fullmatch(r"n\d{8}", str(value[0])):
        value = value[1]
    if type(value) not in (str, int):
        _refuse(f"{str(value)[:40]} is not a name")
    return str(value).strip()


def _index(value: Any) -> int | None:
    match = _NUMBER.fullmatch(str(value).strip())
    return int(match[1]) if match else None


def _from_records(records: Sequence[dict[Any, Any]]) -> list[str]:
    keys = [str(key) for key in records[0]]
    if (name := _heading(keys, _NAME_HEADINGS)) is None:
        _refuse("its entries have no 'name' or 'label'")
    names = [_name(record.get(keys[name])) for record in records]
    if (index := _heading(keys, _INDEX_HEADINGS)) is None:
        return names
    return _in_order([(record.get(keys[index]), each) for record, each in zip(records, names, strict=True)])


def _in_order(pairs: Sequence[tuple[Any, str]]) -> list[str]:
    names: dict[int, str] = {}
    for written, name in pairs:
        if (index := _index(written)) is None:
            _refuse(f"the index of {name!r} is {str(written)[:40]!r}, not a whole number")
        if index in names:
            _refuse(f"{names[index]!r} and {name!r} both have the index {index}")
        names[index] = name
    if (gap := next((index for index in range(len(names)) if index not in names), None)) is not None:
        _refuse(f"no class has the index {gap}; indices count from 0, as the model's outputs do")
    return [names[index] for index in range(len(names))]


def _checked(names: list[str]) -> tuple[str, ...]:
    if not names:
        _refuse("it holds no names")
    for index, name in enumerate(names):
        if not name:
            _refuse(f"class {index} has no name")
        if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", name):
            _refuse(f"the name of class {index}, {name[:40]!r}, has a line break or control character")
    return tuple(names)


def _from_lines(text: str, is_table: bool) -> list[str]:
    # Excel's hint at its separator.
    text = re.sub(r'\A"?sep=.?"?\n', "\n", text, flags=re.I)
    for delimiter in _delimiters(text):
        try:
            rows = _rows(text, delimiter)
        except csv.Error:
            if is_table:
                raise
            continue
        if _are_bare_indices(rows, has_empty_column=delimiter in text):
            _refuse(_ONLY_NUMBERS)
        if (names := _from_table(rows, is_table)) is not None:
            return names
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    numbered = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    if lines and len(numbered) == len(lines) and any(int(match[1]) == 0 for match in numbered):
        return _in_order([(match[1], match[2]) for match in numbered])
    return lines


def _delimiters(text: str) -> list[str]:
    """The one after most lines' index, or that most lines have. A comma comes last: names hold commas."""
    lines = [line for line in text.split("\n") if line.strip()]
    after_index = [found[1] for line in lines if (found := _AFTER_INDEX.match(line))]
    if leading := [mark for mark in "\t;|," if 2 * after_index.count(mark) > len(lines)]:
        return leading
    return [mark for mark in "\t;|" if 2 * sum(mark in line for line in lines) > len(lines)][:1] or [","]


def _rows(text: str, delimiter: str) -> list[Line]:
    """The rows and columns that hold anything, each row with its line number."""
    reader = csv.reader(
        text.splitlines(keepends=True), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    used = sorted({column for _, cells in rows for column, cell in enumerate(cells) if cell})
    # Short rows are filled up, so one long line among many would take the square of the file's size.
    if len(rows) * len(used) > _MAX_CELLS:
        _refuse(f"its {len(rows)} rows of up to {len(used)} cells are past the limit of {_MAX_CELLS:,} cells")
    return [(line, [cells[column] if column < len(cells) else "" for column in used]) for line, cells in rows]


def _are_bare_indices(rows: list[Line], has_empty_column: bool) -> bool:
    """A lone column of numbers holds names, unless its heading or an empty column beside it says not."""
    if len(rows) < 2 or len(rows[0][1]) != 1:
        return False
    first, *rest = (cells[0] for _, cells in rows)
    is_index = has_empty_column if _index(first) is not None else bool(_INDEX_HEADINGS.fullmatch(first))
    return is_index and all(_index(cell) is not None for cell in rest)


def _heading(cells: Sequence[str], pattern: re.Pattern[str]) -> int | None:
    """With both `label` and `name`, the label is usually a code."""
    matches = [column for column, cell in enumerate(cells) if pattern.fullmatch(cell)]
    return max(matches, key=lambda column: "name" in cells[column].lower(), default=None)


def _from_table(rows: list[Line], is_table: bool) -> list[str] | None:
    """None where the lines are plain names after all."""
    if not rows:
        return []
    if len(rows[0][1]) == 1:
        names = [cells[0] for _, cells in rows]
        has_heading = len(names) > 1 and _NAME_HEADINGS.fullmatch(names[0])
        return names[bool(has_heading) :] if is_table else None
    if len(rows) == 1:
        return [] if _INDEX_HEADINGS.fullmatch(rows[0][1][0]) else rows[0][1]
    rows = _without_title(rows)
    heading = rows[0][1] if _is_heading(rows) else None
    body = rows[1:] if heading else rows
    columns = list(zip(*(cells for _, cells in body), strict=True))
    numeric = [
        at
        for at, column in enumerate(columns)
        if 2 * sum(_index(c) is not None for c in column) > len(column)
    ]
    index = _heading(heading or [], _INDEX_HEADINGS)
    if index not in numeric:
        index = next(iter(numeric), None)
    if index is None and heading is None:
        return _refuse_columns(rows) if is_table else None
    others = [at for at in range(len(columns)) if at != index]
    worded = [at for at in others if at not in numeric] or others
    named = _heading([heading[at] for at in worded], _NAME_HEADINGS) if heading else None
    if named is None and worded[0] in numeric:
        _refuse(_ONLY_NUMBERS)
    if named is None and len(worded) > 1:
        _refuse_columns(rows)
    names = list(columns[worded[named or 0]])
    for line, cells in body:
        if heading and any(cell and not title for cell, title in list(zip(cells, heading, strict=True))[1:]):
            _refuse(f"line {line} has more cells than the header; put a name that holds a comma in quotes")
    return names if index is None else _in_order(list(zip(columns[index], names, strict=True)))


def _is_heading(rows: list[Line]) -> bool:
    """Known words, or no number above a column of numbers."""
    first, second = rows[0][1], rows[1][1]
    if any(_index(cell) is not None for cell in first[:1]):
        return False
    if any(_NAME_HEADINGS.fullmatch(cell) or _INDEX_HEADINGS.fullmatch(cell) for cell in first):
        return all(_index(cell) is None for cell in first)
    above_numbers = any(
        _index(a) is None and _index(b) is not None for a, b in zip(first, second, strict=True)
    )
    return above_numbers and any(_index(cell) == 0 for _, cells in rows[1:] for cell in cells)


def _without_title(rows: list[Line]) -> list[Line]:
    """A title or a comment fills one cell, above a header or above a table whose indices start at 0."""
    start = 0
    while sum(map(bool, rows[start][1])) == 1 and rows[start][1][0][:1] not in "0123456789":
        start += 1
        if start > len(rows) - 2:
            return rows
    below = rows[start:]
    return below if _is_heading(below) or "0" in below[0][1] else rows


def _refuse_columns(rows: list[Line]) -> NoReturn:
    line, cells = max(rows, key=lambda row: sum(map(bool, row[1])))
    _refuse(
        f"it is unclear which cell of line {line} ({', '.join(filter(None, cells))[:60]}) is the name; "
        "add a header row with a column called name, and put a name that holds a comma in quotes"
    )
