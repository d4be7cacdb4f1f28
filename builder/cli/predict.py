"""`predict`: a model folder's answers for pictures, without a container or a server."""

import json
import math
import os
import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path

import click

from torchcrate.builder import progress
from torchcrate.builder.cli import console
from torchcrate.builder.cli.options import command
from torchcrate.builder.errors import InputError, StepError
from torchcrate.serving import cpus, watchdog
from torchcrate.serving.errors import ConfigError
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.predict.config import read_config
from torchcrate.serving.predict.shard import COUNT_HELP, INDEX_HELP, Shard

_MODEL_REMEDY = "Check that forward takes any picture. If the GPU is the cause, set TORCHCRATE_DEVICE=cpu."


@command()
@click.argument("path", metavar="FOLDER", type=click.Path(path_type=Path), envvar="FOLDER")
@click.argument(
    "pictures",
    metavar="PICTURE_OR_DIR...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, path_type=Path),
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
@click.option("--shard-index", type=int, envvar="TORCHCRATE_SHARD_INDEX", help=INDEX_HELP)
@click.option("--shard-count", type=int, envvar="TORCHCRATE_SHARD_COUNT", help=COUNT_HELP)
def predict_command(
    path: Path,
    pictures: tuple[Path, ...],
    top_k: int,
    min_score: float,
    draw: Path | None,
    shard_index: int | None,
    shard_count: int | None,
    as_json: bool,
) -> None:
    """Print a model folder's predictions, one line of JSON per picture.

    A folder is searched for pictures at any depth. With a folder, several pictures or --json, each line
    also names its picture.
    """
    try:
        shard, config = Shard.read(shard_index, shard_count, os.environ), read_config(os.environ)
    except ConfigError as error:
        raise InputError(str(error)) from error
    cpus.limit_libraries(config.threads or cpus.available())

    from torchcrate.builder.cli import drawings
    from torchcrate.serving.predict.job import Job
    from torchcrate.serving.tasks.base import Options

    if math.isnan(min_score):  # click's range lets it through, and no score would reach it
        raise InputError("--min-score is not a number.", "Give a number from 0 to 1.")
    folder = ModelFolder.open(path)
    if folder.info.requirements:
        from torchcrate.builder.image.wheels import user_packages

        user_packages.activate(folder.info)
    has_folders = any(picture.is_dir() for picture in pictures)
    alone = len(pictures) == 1 and not has_folders
    if not has_folders:  # a speed-up takes longer to set up than it saves on a few pictures
        config = replace(config, speed_ups=("none",))
    if draw and has_folders:
        raise InputError(
            "--draw takes pictures, and no folder of them.", "Name the pictures, as in DIR/*.jpg."
        )
    job = Job(folder, pictures, shard, config)
    if draw and not (job.predictor.task.drawable or job.predictor.reshapes):
        raise InputError(
            "--draw: this model's outputs are not classes, boxes, a mask or a picture.", "Leave it out."
        )
    targets = drawings.targets(draw, pictures, folder) if draw else {}
    for warning in shard.warnings(os.environ):
        progress.warn(warning)

    lines = sys.stdout
    hung = watchdog.watching(config.inference_timeout, lambda error: console.abort(StepError(str(error))))
    with hung, redirect_stdout(sys.stderr):  # a hook may print
        model = job.load(config.device or "auto")
        progress.note("Running %s on: %s", folder.info.file, model.device_name)
        details = {"artifact": str(folder.model_file), "method": folder.info.method, "device": model.device}
        bar = nullcontext() if alone else progress.step("Predicting", job.total, quiet=True, unit="files")
        with bar as step:
            for outcome in job.outcomes(model, Options(top_k, min_score)):
                picture = outcome.entry.path
                if step:
                    step.advance(1)
                if outcome.skipped:
                    progress.log.debug("Skipped %r: %s", picture, outcome.skipped)
                    continue
                if outcome.error:
                    if outcome.model_failed:
                        failure: InputError | StepError = StepError(outcome.error, _MODEL_REMEDY)
                    else:
                        failure = (InputError if outcome.bad_file else StepError)(
                            f"{picture}: {outcome.error}"
                        )
                    if alone:
                        raise failure
                    console.error(failure)
                elif target := targets.get(Path(picture)):
                    drawings.save(job.predictor.draw(outcome.data, outcome.result), target)
                    progress.note("Drew %s", target)
                line = job.line(outcome, details if as_json else {})
                print(json.dumps(outcome.result if alone and not as_json else line), file=lines, flush=True)
    if status := job.exit_status():
        raise (InputError if status == InputError.exit_status else StepError)(job.summary())
    if not alone or shard.count > 1:
        progress.note("%s", job.summary())
