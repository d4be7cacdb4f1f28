"""The figures of one part: saved as they come, and shown as Markdown."""

import importlib.metadata
import json
import platform
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from torchcrate.builder import cache, progress
from torchcrate.serving import cpus

Cell = tuple[str, str]  # a measure, and who was measured


class Results:
    """`samples[measure][who]` has a value a repeat. `notes` say what they were measured with."""

    def __init__(self, path: Path, stored: dict[str, Any]) -> None:
        self.path = path
        self.notes: dict[str, str] = stored.get("notes", {})
        self.samples: dict[str, dict[str, list[float]]] = stored.get("samples", {})
        self.sweeps: dict[str, dict[str, float]] = stored.get("sweeps", {})

    def add(self, measure: str, who: str, value: float) -> None:
        self.samples.setdefault(measure, {}).setdefault(who, []).append(value)
        progress.note("%s: %s: %s", measure, who, number(value))
        self.save()

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        stored = {"notes": self.notes, "samples": self.samples, "sweeps": self.sweeps}
        cache.write_atomically(self.path, json.dumps(stored, indent=1) + "\n")

    def values(self, cell: Cell) -> list[float]:
        return self.samples.get(cell[0], {}).get(cell[1], [])

    def shown(self, cell: Cell) -> str:
        """The median, and the range of the repeats."""
        if not (values := self.values(cell)):
            return "-"
        spread = f" ({number(min(values))} to {number(max(values))})" if min(values) < max(values) else ""
        return number(statistics.median(values)) + spread

    def best(self, measure: str, among: Iterable[str], lowest: bool = False) -> Cell:
        medians = {who: statistics.median(v) for who in among if (v := self.values((measure, who)))}
        return measure, (min if lowest else max)(medians, key=medians.__getitem__, default="")


@dataclass(frozen=True)
class Ratio:
    """Of two medians, `over` / `under`."""

    title: str
    over: Cell
    under: Cell

    def row(self, results: Results) -> list[str]:
        over, under = results.values(self.over), results.values(self.under)
        if not (over and under):
            return [self.title, "not measured", "-"]
        sides = " / ".join(f"{cell[1]} {results.shown(cell)}" for cell in (self.over, self.under))
        return [self.title, sides, f"{statistics.median(over) / statistics.median(under):.2f}×"]


def number(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def table(rows: Sequence[Sequence[str]]) -> str:
    head, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))


def ratio_table(rows: Iterable[Sequence[str]]) -> str:
    return table([["", "Medians (range)", "Ratio"], *rows])


def sample_table(results: Results, only: Sequence[str] = ()) -> str:
    """Of all measures, or `only` those."""
    measures = [measure for measure in results.samples if measure in only or not only]
    everyone = list(dict.fromkeys(who for measure in measures for who in results.samples[measure]))
    rows = [[measure, *(results.shown((measure, who)) for who in everyone)] for measure in measures]
    return table([["", *everyone], *rows])


def note_list(results: Results) -> str:
    return "\n".join(f"- {name}: {text}" for name, text in results.notes.items())


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return (
        f"{cpus.available()} cores of {next(names, platform.machine())}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, torch {importlib.metadata.version('torch')}"
    )
