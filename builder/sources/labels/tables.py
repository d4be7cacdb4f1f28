"""Class names in a table, with any separator, with or without a header."""

import csv
import re
from typing import NoReturn

from torchcrate.builder.sources.labels.names import (
    FOLDER_HEADINGS,
    INDEX_HEADINGS,
    NAME_HEADINGS,
    SYNSET,
    Labels,
    heading_at,
    index_of,
    numbered,
    refuse,
)

_MAX_CELLS = 10_000_000
_ONLY_NUMBERS = (
    "it holds only numbers, so its column of names is missing or empty; "
    "if numbers are the names, put the heading name above them"
)
# A comma between digits, with another separator after them, is a decimal or thousands mark.
_AFTER_INDEX = re.compile(r' *"?[0-9]+"? *([\t;|]|,(?![0-9,.]+"? *[\t;|]))')
_MEASURES = re.compile(r"[rgb]|red|green|blue|count|total|images|instances|frequency|train|val|test", re.I)
_TRAINING_ID = re.compile(r"train[ _]?id", re.I)

Line = tuple[int, list[str]]


def from_text(text: str, is_table: bool) -> Labels | None:
    """None where the lines are no table."""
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
            refuse(_ONLY_NUMBERS)
        if (names := _from_table(rows, is_table)) is not None:
            return names
    return None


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
        refuse(f"its {len(rows)} rows of up to {len(used)} cells are past the limit of {_MAX_CELLS:,} cells")
    return [(line, [cells[column] if column < len(cells) else "" for column in used]) for line, cells in rows]


def _are_bare_indices(rows: list[Line], has_empty_column: bool) -> bool:
    """A lone column of numbers holds names, unless its heading or an empty column beside it says not."""
    if len(rows) < 2 or len(rows[0][1]) != 1:
        return False
    first, *rest = (cells[0] for _, cells in rows)
    is_index = has_empty_column if index_of(first) is not None else bool(INDEX_HEADINGS.fullmatch(first))
    return is_index and all(index_of(cell) is not None for cell in rest)


def _from_table(rows: list[Line], is_table: bool) -> Labels | None:
    """None where the lines are plain names after all."""
    if not rows:
        return Labels(())
    if len(rows[0][1]) == 1:
        names = [cells[0] for _, cells in rows]
        has_heading = len(names) > 1 and NAME_HEADINGS.fullmatch(names[0])
        return Labels(tuple(names[bool(has_heading) :])) if is_table else None
    if len(rows) == 1:
        return Labels(() if INDEX_HEADINGS.fullmatch(rows[0][1][0]) else tuple(rows[0][1]))
    rows = _without_title(rows)
    heading = rows[0][1] if _is_heading(rows) else None
    body = rows[1:] if heading else rows
    columns = list(zip(*(cells for _, cells in body), strict=True))
    numeric = [
        at
        for at, column in enumerate(columns)
        if 2 * sum(index_of(c) is not None for c in column) > len(column)
    ]
    folder = heading_at(heading or [], FOLDER_HEADINGS)
    if folder is None:
        folder = next((at for at, column in enumerate(columns) if all(map(SYNSET.fullmatch, column))), None)
    index = _index_column(heading, [at for at in numeric if at != folder])
    if folder is not None and len(columns) - (index is not None) == 1:
        folder = None
    if index is None and heading is None and folder is None:
        return _refuse_columns(rows) if is_table else None
    others = [at for at in range(len(columns)) if at not in (index, folder)]
    worded = [at for at in others if at not in numeric] or others
    named = heading_at([heading[at] for at in worded], NAME_HEADINGS) if heading else None
    if named is None and worded[0] in numeric:
        refuse(_ONLY_NUMBERS)
    if named is None and len(worded) > 1:
        _refuse_columns(rows)
    names = list(columns[worded[named or 0]])
    for line, cells in body:
        if heading and any(cell and not title for cell, title in list(zip(cells, heading, strict=True))[1:]):
            refuse(f"line {line} has more cells than the header; put a name that holds a comma in quotes")
    if index is not None:
        return numbered(list(zip(columns[index], names, strict=True)))
    return Labels(tuple(names), folders=None if folder is None else columns[folder])


def _index_column(heading: list[str] | None, numeric: list[int]) -> int | None:
    if heading is None:
        return next(iter(numeric), None)
    if any(_TRAINING_ID.fullmatch(cell) for cell in heading):
        refuse(
            "it has two kinds of id; keep the rows that were trained on, with the training id as the index"
        )
    if (index := heading_at(heading, INDEX_HEADINGS)) in numeric:
        return index
    return next((at for at in numeric if not _MEASURES.fullmatch(heading[at])), None)


def is_known_heading(cells: list[str]) -> bool:
    return len(cells) > 1 and all(NAME_HEADINGS.fullmatch(c) or INDEX_HEADINGS.fullmatch(c) for c in cells)


def _is_heading(rows: list[Line]) -> bool:
    """Known words, or no number above a column of numbers."""
    first, second = rows[0][1], rows[1][1]
    if any(index_of(cell) is not None for cell in first[:1]):
        return False
    if any(NAME_HEADINGS.fullmatch(cell) or INDEX_HEADINGS.fullmatch(cell) for cell in first):
        return all(index_of(cell) is None for cell in first)
    above_numbers = any(
        index_of(a) is None and index_of(b) is not None for a, b in zip(first, second, strict=True)
    )
    return above_numbers and any(index_of(cell) == 0 for _, cells in rows[1:] for cell in cells)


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
    refuse(
        f"it is unclear which cell of line {line} ({', '.join(filter(None, cells))[:60]}) is the name; "
        "add a header row with a column called name, and put a name that holds a comma in quotes"
    )
