"""What `tune` leaves in OUT_DIR: its trials as JSON, and a plot of them."""

import importlib.util
import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchcrate.builder import cache, ownership, progress
from torchcrate.builder.measure.timing import Timing

if TYPE_CHECKING:
    from torchcrate.builder.measure.tune import Tuning

_DATA, _PLOT = "tune.json", "tune.png"


def check(out_dir: Path, model: str, image_size: str, inputs: ownership.Inputs) -> ownership.Record:
    """The record of the folder to write in. Raises if a file of the user's is in the way."""
    record = ownership.Record(out_dir / f"{model}_tune_{image_size}")
    if not record.hashes:
        with suppress(OSError, ValueError, RecursionError):
            earlier = json.loads((record.folder / _DATA).read_bytes())
            if isinstance(earlier, dict) and {"max_latency_ms", "trials", "json", "plot"} <= earlier.keys():
                record.adopt([_DATA, _PLOT] if earlier["plot"] else [_DATA])
    record.refuse_others([_DATA, _PLOT], inputs, "OUT_DIR or NAME")
    return record


def write(tuning: "Tuning", out_dir: Path) -> dict[str, Any]:
    """Returns what the JSON file holds."""
    record = check(out_dir, tuning.model, tuning.image_size, {})
    record.folder.mkdir(parents=True, exist_ok=True)
    data, picture = record.folder / _DATA, record.folder / _PLOT
    with record.writing([_DATA, _PLOT]):
        picture.unlink(missing_ok=True)
        if importlib.util.find_spec("matplotlib") is None:
            progress.warn("There is no plot without matplotlib: pip install 'torchcrate[plot]'")
        elif any(trial.timing for trial in tuning.trials):
            _plot(tuning, picture)
        details = {**asdict(tuning), "json": str(data), "plot": str(picture) if picture.exists() else None}
        cache.write_atomically(data, json.dumps(details, indent=1) + "\n")
    return details


def _plot(tuning: "Tuning", path: Path) -> None:
    from matplotlib.figure import Figure

    lines: dict[str, dict[int, Timing]] = {}
    for trial in tuning.trials:
        if trial.timing:
            lines.setdefault(f"{trial.title}, {trial.precision}", {})[trial.batch_size] = trial.timing
    figure = Figure(figsize=(8, 5), layout="constrained")
    plot = figure.subplots()
    for label, timings in lines.items():
        points = [(timing.p99_ms, timing.images_per_second) for timing in timings.values()]
        plot.plot(*zip(*points, strict=True), marker="o", label=label)
        for size, point in zip(timings, points, strict=True):
            plot.annotate(str(size), point, xytext=(4, 5), textcoords="offset points", fontsize=8)
    if tuning.best and (best := tuning.best.timing):
        plot.plot(best.p99_ms, best.images_per_second, "ko", fillstyle="none", ms=16, label="recommended")
    plot.axvline(tuning.max_latency_ms, color="grey", linestyle="--", label="latency limit")
    plot.set(xscale="log", xlabel="p99 latency of a batch, ms", ylabel="images/s")
    plot.set_title(f"{tuning.model} on {tuning.device}; numbers are batch sizes", parse_math=False)
    plot.set_ylim(bottom=0)
    plot.grid(alpha=0.3)
    plot.legend()
    figure.savefig(path, dpi=120)
