"""The text that `compare` prints."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torchcrate.builder.cli import console
from torchcrate.builder.compare.folders import Setting

if TYPE_CHECKING:
    from torchcrate.builder.compare.answers import Tally

_LABELS_SHOWN = 5
_WIDEST = 60


def weights(differences: Sequence[dict[str, Any]], compared: int) -> str:
    if not differences:
        return f"All {compared} tensors are identical."
    rows = [("KEY", "A", "B", "LARGEST DIFFERENCE"), *map(_weight_row, differences)]
    return f"{console.table(rows)}\n{len(differences)} of {compared} tensors differ."


def _weight_row(difference: dict[str, Any]) -> tuple[str, ...]:
    def form(side: str) -> str:
        shape = difference[f"{side}_shape"]
        return "-" if shape is None else f"{difference[f'{side}_dtype']} {list(shape)}"

    left, right = form("left"), form("right")
    if "-" in (left, right):
        verdict = f"only in {'B' if left == '-' else 'A'}"
    else:
        verdict = "shapes differ" if difference["largest"] is None else f"{difference['largest']:.4g}"
    return difference["key"], left, right, verdict


def settings(differences: Sequence[Setting]) -> str:
    if not differences:
        return "The recipe, task, labels and hooks are the same."
    return console.table([("SETTING", "A", "B"), *(row for each in differences for row in _rows(each))])


def _rows(setting: Setting) -> Iterator[tuple[str, str, str]]:
    name, a, b = setting.name, setting.a, setting.b
    if name == "labels":
        yield from _label_rows(a or (), b or ())
    elif name == "hooks":
        one, two = (
            f"{' and '.join(h['functions'])}, sha256 {h['sha256'][:12]}" if h else "none" for h in (a, b)
        )
        yield name, one, two
    else:
        yield name, _value(a), _value(b)


def _label_rows(a: Sequence[str], b: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    other = [at for at, (one, two) in enumerate(zip(a, b, strict=False)) if one != two]
    if sorted(a) == sorted(b):
        how = f"the same names, {len(other)} in another place"
    else:
        how = f"{len(b)} names, {len(set(b) - set(a))} of them new" if b else "none"
    yield "labels", f"{len(a)} names" if a else "none", how
    for at in other[:_LABELS_SHOWN]:
        yield f"labels[{at}]", _value(a[at]), _value(b[at])


def _value(value: object) -> str:
    text = _printable(value) if isinstance(value, str) else json.dumps(value)
    return "none" if value is None else text if len(text) <= _WIDEST else f"{text[:_WIDEST]}..."


def _printable(text: str) -> str:
    """A file's name or a label may hold a line break."""
    return text if text.isprintable() else repr(text)


def answers(tally: "Tally") -> str:
    parts = []
    if tally.failed:
        rows = [(_printable(each["picture"]), _printable(each["error"])) for each in tally.failures]
        parts.append(console.table([("NOT COMPARED", "WHY"), *rows]) + _more(tally.failed, len(rows)))
    if changes := tally.changes:
        table = console.table([("PICTURE", "CHANGE", "IN B"), *map(_change_row, changes)])
        parts.append(table + _more(tally.changed, len(changes)))
    close = f"{tally.within_tolerance:,} within the tolerance for {tally.judge.precision}"
    if tally.within_tolerance:
        close += f", with a CHANGE of up to {tally.largest_within_tolerance:.3g}"
    lines = [
        f"The answers differ for {tally.changed:,} of {tally.compared:,} pictures.",
        f"Of the others, {tally.identical:,} are identical and {close}." * (tally.changed < tally.compared),
        f"CHANGE is {tally.judge.measure}." * (tally.identical < tally.compared),
        f"Pictures that neither folder answers: {tally.failed:,}." * bool(tally.failed),
        f"Files skipped as hidden or no pictures: {tally.skipped:,}." * bool(tally.skipped),
    ]
    return "\n\n".join([*parts, "\n".join(filter(None, lines))])


def _change_row(change: dict[str, Any]) -> tuple[str, str, str]:
    amount = "-" if math.isinf(change["amount"]) else f"{change['amount']:.3g}"
    return _printable(change["picture"]), amount, _printable(change["difference"])


def _more(count: int, shown: int) -> str:
    return f"\n... and {count - shown:,} more, which --show {count} lists." * (count > shown)
