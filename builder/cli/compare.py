"""`compare`: what differs between two checkpoints or model folders."""

import math
import os
from dataclasses import asdict
from pathlib import Path

import click

from torchcrate.builder import progress, worker
from torchcrate.builder.cli import compare_tables, console
from torchcrate.builder.cli.options import PrefixedOption, command
from torchcrate.builder.compare import folders
from torchcrate.builder.errors import InputError, StepError
from torchcrate.serving.errors import ConfigError
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.predict.config import read_config

_FILE = click.Path(exists=True, path_type=Path)


@command()
@click.argument("a", type=_FILE, envvar="A")
@click.argument("b", type=_FILE, envvar="B")
@click.option(
    "--pictures",
    cls=PrefixedOption,
    type=_FILE,
    metavar="DIR",
    help="Compare two model folders' answers for the pictures in this folder.",
)
@click.option(
    "--show",
    cls=PrefixedOption,
    type=click.IntRange(1),
    metavar="N",
    default=20,
    show_default=True,
    help="With --pictures: how many of the changed pictures to list.",
)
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
    pictures: Path | None,
    show: int,
    ignore: tuple[str, ...],
    key_a: str | None,
    key_b: str | None,
    allow_pickle: bool,
    as_json: bool,
) -> None:
    """List the weights and settings that differ between two checkpoints or exports.

    Exits with 1 if any weights do, or exist on one side only. With --pictures, it lists the pictures whose
    answers differ instead of the weights, and exits with 1 if there are any.
    """
    if pictures:
        if ignore or key_a or key_b:
            progress.warn("--ignore, --key-a and --key-b choose weights, and have no effect with --pictures.")
        differ = _compare_answers(a, b, pictures, show, as_json)
    else:
        differ = _compare_weights(a, b, ignore, (key_a, key_b), allow_pickle, as_json)
    if differ:
        raise click.exceptions.Exit(1)


def _compare_weights(
    a: Path,
    b: Path,
    ignore: tuple[str, ...],
    keys: tuple[str | None, str | None],
    allow_pickle: bool,
    as_json: bool,
) -> bool:
    with progress.step("Comparing"):
        found = worker.call(
            "torchcrate.builder.sources.checkpoint.compare:report", a, b, ignore, keys, allow_pickle
        )
    differences, settings = found["differences"], None
    lines = [compare_tables.weights(differences, found["compared"])]
    one, two = folders.folder_of(a), folders.folder_of(b)
    if one and two:
        settings = folders.differences(one, two)
        if differences and one.info.weights.sha256 == two.info.weights.sha256:
            lines.append("Both folders record the same source weights, which their files hold differently.")
        lines += ["", compare_tables.settings(settings)]
        start = (
            "These settings differ, so the answers may too" if settings else "The answers were not compared"
        )
        lines.append(f"{start}. To compare them, add --pictures DIR.")
    elif one or two:
        lines.append(f"Only the weights were compared, because {b if one else a} is not an export.")
    for difference in differences:
        difference["largest"] = _for_json(difference["largest"])
    details = {"a": str(a), "b": str(b), "identical": not differences, **found}
    details["settings"] = None if settings is None else list(map(asdict, settings))
    console.result("\n".join(lines), details, as_json)
    return bool(differences)


def _compare_answers(a: Path, b: Path, pictures: Path, show: int, as_json: bool) -> bool:
    from torchcrate.builder.compare import answers  # it imports NumPy

    one, two = _exported(a), _exported(b)
    try:
        config = read_config(os.environ)
    except ConfigError as error:
        raise InputError(str(error)) from error
    tally = answers.compare(one, two, pictures, config, show)
    progress.note("A ran on: %s. B ran on: %s.", *tally.devices)
    settings, same_weights = folders.differences(one, two), one.info.weights.sha256 == two.info.weights.sha256
    weights = f"The folders were exported from {'the same' if same_weights else 'different'} weights."
    text = f"{weights}\n{compare_tables.settings(settings)}\n\n{compare_tables.answers(tally)}"
    counts = ("compared", "changed", "within_tolerance", "identical", "failed", "skipped")
    found = {
        **{name: getattr(tally, name) for name in counts},
        "devices": tally.devices,
        "tolerance": tally.judge.precision,
        "measure": tally.judge.measure,
        "largest_within_tolerance": _for_json(tally.largest_within_tolerance),
        "changes": [change | {"amount": _for_json(change["amount"])} for change in tally.changes],
        "failures": tally.failures,
    }
    details = {
        "a": str(a),
        "b": str(b),
        "same_weights": same_weights,
        "settings": list(map(asdict, settings)),
    }
    console.result(text, {**details, "answers": found}, as_json)
    if tally.failed and not tally.changed:
        raise (InputError if tally.failed == tally.bad_files else StepError)(
            f"Neither folder answers {tally.failed:,} of the pictures, so the comparison is not complete.",
            "Correct the cause, or remove those files.",
        )
    return bool(tally.changed)


def _exported(path: Path) -> ModelFolder:
    if folder := folders.folder_of(path):
        return folder
    raise InputError(
        f"--pictures needs two model folders, and {path} is not one, nor the model file in one.",
        "Export it first, and give the folder that `torchcrate export` wrote.",
    )


def _for_json(number: float | None) -> float | str | None:
    return "inf" if number == math.inf else number  # JSON has no number for it
