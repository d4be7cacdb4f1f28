"""`predict`: a model folder's answers for some pictures, without a container or a server."""

import json
import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import click

from torchcrate.builder import progress
from torchcrate.builder.cli import console
from torchcrate.builder.cli.options import command
from torchcrate.builder.errors import InputError, StepError
from torchcrate.preprocessing.errors import PictureError
from torchcrate.serving.errors import last_line
from torchcrate.serving.folder import ModelFolder

if TYPE_CHECKING:
    from torchcrate.preprocessing.pipeline import Prepared
    from torchcrate.serving.outputs import Row
    from torchcrate.serving.runtimes.base import Model


@command()
@click.argument("path", metavar="FOLDER", type=click.Path(path_type=Path), envvar="FOLDER")
@click.argument(
    "pictures",
    metavar="PICTURE...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    envvar="PICTURE",
)
@click.option(
    "--top-k", type=click.IntRange(1), default=5, show_default=True, envvar="TOP_K", help="Classes to list."
)
@click.option(
    "--min-score",
    type=click.FloatRange(0, 1),
    default=0.05,
    show_default=True,
    envvar="MIN_SCORE",
    help="The weakest detection to list.",
)
@click.option(
    "--draw",
    type=click.Path(path_type=Path),
    envvar="DRAW",
    help="Draw the answer on the picture, or save one that is a picture: to a .png file, or into a folder.",
)
def predict_command(
    path: Path, pictures: tuple[Path, ...], top_k: int, min_score: float, draw: Path | None, as_json: bool
) -> None:
    """Print a model folder's predictions, one line of JSON per picture.

    With several pictures, or --json, each line also names its picture.
    """
    from torchcrate.builder.cli import drawings
    from torchcrate.serving import runtimes
    from torchcrate.serving.checks import selfcheck, stored_answer
    from torchcrate.serving.predictor import Predictor
    from torchcrate.serving.tasks.base import Options

    folder = ModelFolder.open(path)
    info, predictor = folder.info, Predictor(folder.info)
    if draw and not predictor.task.drawable:
        raise InputError(
            "--draw: this model's outputs are not classes, boxes, a mask or a picture.", "Leave it out."
        )
    targets = drawings.targets(draw, pictures, folder) if draw else {}
    if folder.answer_file:
        sample, expected = selfcheck.read_proof(folder)
        stored_answer.require_same(folder, expected, sample)

    @cache
    def loaded() -> "Model":
        model = runtimes.load(folder, os.environ.get("TORCHCRATE_DEVICE", "").strip().lower() or "auto")
        progress.note("Running %s on: %s", info.file, model.device_name)
        return model

    failed = 0
    for picture in pictures:
        about = {"picture": str(picture)} if as_json or len(pictures) > 1 else {}
        try:
            prepared = predictor.preprocess(data := picture.read_bytes())
            row = _run(model := loaded(), prepared, picture)
            # A picture may also be too large for its answer.
            result = predictor.postprocess(row, prepared, Options(top_k, min_score))
        except PictureError as error:
            if len(pictures) == 1:
                raise InputError(f"{picture}: {error}") from error
            failed += 1
            console.error(InputError(f"{picture}: {error}"))
            console.result(json.dumps(line := {**about, "error": str(error)}), line, as_json)
            continue
        if target := targets.get(picture):
            drawings.save(predictor.draw(data, result), target)
            progress.note("Drew %s", target)
        details = {"artifact": str(folder.model_file), "method": info.method, "device": model.device}
        console.result(json.dumps(about | result), about | details | result, as_json)
    if failed:
        raise InputError(f"{failed} of {len(pictures)} pictures could not be read.")


def _run(model: "Model", prepared: "Prepared", picture: Path) -> "Row":
    try:
        (row,) = model.run(prepared.array[None])
    except Exception as error:  # each runtime has its own kinds
        raise StepError(
            f"The model failed on {picture}: {last_line(error)}.",
            "Check that forward takes any picture. If the GPU is the cause, set TORCHCRATE_DEVICE=cpu.",
        ) from error
    return row
