"""`compare`: the parameters and buffers that differ between two files."""

import math
from pathlib import Path
from typing import Any

import click

from torchcrate.builder import progress, worker
from torchcrate.builder.cli import console
from torchcrate.builder.cli.options import command

_FILE = click.Path(exists=True, path_type=Path)


@command()
@click.argument("a", type=_FILE, envvar="A")
@click.argument("b", type=_FILE, envvar="B")
@click.option(
    "--ignore",
    metavar="KEY",
    multiple=True,
    envvar="IGNORE",
    help="Leave out a key, a module (fc) or a glob (*.running_mean). May be repeated.",
)
@click.option("--key-a", metavar="KEY", help="Which weights to take from A, if it holds several.")
@click.option("--key-b", metavar="KEY", help="The same for B.")
@click.option(
    "--allow-pickle",
    is_flag=True,
    envvar=["TORCHCRATE_ALLOW_PICKLE", "ALLOW_PICKLE"],
    help="Let files that you trust run code as they load.",
)
def compare_command(
    a: Path,
    b: Path,
    ignore: tuple[str, ...],
    key_a: str | None,
    key_b: str | None,
    allow_pickle: bool,
    as_json: bool,
) -> None:
    """List the weights that differ between two checkpoints or exports.

    Exits with 1 if any do, or exist on one side only.
    """
    with progress.step("Comparing"):
        found = worker.call(
            "torchcrate.builder.sources.checkpoint.compare:report", a, b, ignore, (key_a, key_b), allow_pickle
        )
    differences, compared = found["differences"], found["compared"]
    text = f"All {compared} tensors are identical."
    if differences:
        rows = [("KEY", "A", "B", "LARGEST DIFFERENCE"), *map(_row, differences)]
        text = f"{console.table(rows)}\n{len(differences)} of {compared} tensors differ."
    for difference in differences:
        if difference["largest"] == math.inf:
            difference["largest"] = "inf"  # JSON has no number for it
    console.result(text, {"a": str(a), "b": str(b), "identical": not differences, **found}, as_json)
    if differences:
        raise click.exceptions.Exit(1)


def _row(difference: dict[str, Any]) -> tuple[str, ...]:
    shapes = [difference[f"{side}_shape"] for side in ("left", "right")]
    dtypes = [difference[f"{side}_dtype"] for side in ("left", "right")]
    forms = [
        "-" if shape is None else f"{dtype} {list(shape)}"
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]
    if None in shapes:
        verdict = f"only in {'B' if shapes[0] is None else 'A'}"
    else:
        verdict = "shapes differ" if difference["largest"] is None else f"{difference['largest']:.4g}"
    return difference["key"], *forms, verdict
