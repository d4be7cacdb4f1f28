"""Class names in plain text, with whatever a data set puts before or after each name."""

import re

from torchcrate.builder.sources.labels import tables
from torchcrate.builder.sources.labels.names import SYNSET, Labels, numbered, refuse, refuse_pictures

_NUMBER_FIRST = re.compile(r"([0-9]{1,9})(?:\s*[:=]\s*|\s+-\s+|[.)]?\s+)(\S.*)")
_NUMBER_LAST = re.compile(r"(.*[^\s:=])(?: ?[:=]\s*|\s+)([0-9]{1,9})")
_SYNSET_FIRST = re.compile(rf"({SYNSET.pattern})(?:[ \t:]+(?:[0-9]+ )?(\S.*))?")
_COLOUR = r"[0-9]{1,3}[ \t]+[0-9]{1,3}[ \t]+[0-9]{1,3}"
# Each gives the name, in a file that lists the classes in order.
_DECORATED = (
    re.compile(r"(?P<name>[^:]+):[0-9]+,[0-9]+,[0-9]+:[^:]*:[^:]*"),  # CVAT's labelmap.txt
    re.compile(rf"{_COLOUR}[ \t]+(?P<name>[^\s0-9].*)"),  # CamVid's label_colors.txt
    re.compile(rf"(?P<name>[^\s0-9]\S*)[ \t]+{_COLOUR}"),
    re.compile(r"""(["'])(?P<name>(?:(?!\1).)+)\1,?"""),
)
_ROW_OF_NUMBERS = re.compile(r"[0-9.eE+-]+(?: +[0-9.eE+-]+)+")
_SETTING = re.compile(r"[\w.-]+ *=.*|[\w.-]+ *:(?: .*)?|\[[\w. -]+\]")
_POINTER = "version https://git-lfs"


def from_lines(text: str, is_table: bool) -> Labels:
    if text.startswith(_POINTER):
        refuse("it is a Git LFS pointer; run `git lfs pull`")
    lines = [line for each in text.split("\n") if (line := each.strip()) and not line.startswith("# ")]
    refuse_pictures(lines)
    if not is_table:
        if synsets := _all(_SYNSET_FIRST, lines):
            return Labels(tuple(m[2] or m[1] for m in synsets), folders=tuple(m[1] for m in synsets))
        for pattern in _DECORATED:
            if matches := _all(pattern, lines):
                return Labels(tuple(match["name"].strip() for match in matches))
    if (table := tables.from_text(text, is_table)) is not None:
        return table
    if _all(_ROW_OF_NUMBERS, lines):
        refuse("it holds rows of numbers, as the annotations of one picture do; give the data set's YAML")
    return _with_ids(lines) or _plain(lines)


def _all(pattern: re.Pattern[str], lines: list[str]) -> list[re.Match[str]]:
    matches = [match for line in lines if len(line) < 1000 and (match := pattern.fullmatch(line))]
    return matches if len(matches) == len(lines) else []


def _with_ids(lines: list[str]) -> Labels | None:
    """In `10 euro` and `grade 1` the number belongs to the name: the rest alone tells no classes apart."""
    body = lines[1:] if lines and tables.is_known_heading(lines[0].split()) else lines
    first = [(match[1], match[2]) for match in _all(_NUMBER_FIRST, body)]
    last = [(match[2], match[1]) for match in _all(_NUMBER_LAST, body)]
    for pairs in filter(None, (first, last)):
        ids = sorted(int(index) for index, _ in pairs)
        if len(pairs) > 1 and len({name.removesuffix("s") for _, name in pairs}) == 1:
            continue  # `0 fingers`, `1 finger`
        are_distinct = 2 * len({name for _, name in pairs}) > len(pairs) > 1
        if pairs is first and (ids[0] == 0 or (ids[0] == 1 and are_distinct)):
            return numbered(pairs)
        if ids[0] <= 1 and are_distinct and ids == list(range(ids[0], ids[0] + len(ids))):
            return numbered(pairs)
    return None


def _plain(lines: list[str]) -> Labels:
    settings = [line for line in lines if _SETTING.fullmatch(line)]
    # `colour: red` and `colour: blue` are names, and no file of settings repeats its keys so.
    keys = {re.split("[:=]", line)[0] for line in settings}
    if 2 * len(keys) > len(lines) > 1:
        refuse(f"its lines are settings ({settings[0][:40]}), not names; if they are names, use a JSON list")
    # LabelMe gives this one the index -1.
    return Labels(tuple(lines[lines[:1] == ["__ignore__"] :]))
