"""The image's `predict` command. `torchcrate predict` runs the same job, with a progress bar."""

import argparse
import json
import os
import signal
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import NoReturn, TextIO

from torchcrate.serving import cpus, logs, watchdog
from torchcrate.serving.errors import ConfigError, FolderError, ServingError
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.predict.config import VARIABLES, read_config
from torchcrate.serving.predict.shard import COUNT_HELP, INDEX_HELP, Shard
from torchcrate.serving.server.config import Config

_PROGRESS_SECONDS = 15


def main() -> NoReturn:
    arguments, lines = _arguments(), sys.stdout
    # Process 1 of a container would ignore SIGTERM. A run that is cut short must not end with 0.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: os._exit(128 + received))
    logs.configure(style="text")
    try:
        config = read_config(os.environ)
        with redirect_stdout(sys.stderr), watchdog.watching(config.inference_timeout, _fail):  # hooks print
            status = _predict(arguments, config, lines)
    except (ServingError, OSError) as error:
        _fail(error)
    os._exit(status)  # without waiting for the threads; each line has been flushed


def _fail(error: Exception) -> NoReturn:
    _say(f"error: {error}")
    os._exit(2 if isinstance(error, ConfigError | FolderError) else 1)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "predict",
        description="Print a model folder's predictions, one line of JSON per picture.",
        epilog=f"Settings: {', '.join(VARIABLES)}.",
    )
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="The model folder: /model in the image.")
    parser.add_argument("paths", metavar="PICTURE_OR_DIR", nargs="+", type=Path, help="What to answer.")
    parser.add_argument("--top-k", type=int, default=5, help="Classes to list.")
    parser.add_argument("--min-score", type=float, default=0.05, help="The weakest detection to list.")
    for name, text in (("index", INDEX_HELP), ("count", COUNT_HELP)):
        default = os.environ.get(f"TORCHCRATE_SHARD_{name.upper()}") or None
        parser.add_argument(f"--shard-{name}", type=int, default=default, help=text)
    arguments = parser.parse_intermixed_args()
    if arguments.top_k < 1 or not 0 <= arguments.min_score <= 1:
        parser.error("--top-k must be 1 or more, and --min-score from 0 to 1.")
    for path in arguments.paths:
        if not path.exists():
            parser.error(f"{path} does not exist. Check that it is mounted.")
    return arguments


def _predict(arguments: argparse.Namespace, config: Config, lines: TextIO) -> int:
    shard = Shard.read(arguments.shard_index, arguments.shard_count, os.environ)
    for warning in shard.warnings(os.environ):
        _say(f"warning: {warning}")
    folder = ModelFolder.open(arguments.folder)
    cpus.limit_libraries(config.threads or cpus.available())

    from torchcrate.serving.predict.job import Job
    from torchcrate.serving.tasks.base import Options

    job = Job(folder, arguments.paths, shard, config)
    # As for the server, a gpu image runs on the CPU only when it is told to.
    model = job.load(config.device or folder.info.device)
    _say(f"Running {folder.info.file} on: {model.device_name}")
    said = time.monotonic()
    for done, outcome in enumerate(job.outcomes(model, Options(arguments.top_k, arguments.min_score)), 1):
        if not outcome.skipped:
            print(json.dumps(job.line(outcome, {})), file=lines, flush=True)
        if outcome.error:
            _say(f"error: {outcome.entry.path}: {outcome.error}")
        if (now := time.monotonic()) - said > _PROGRESS_SECONDS:
            _say(f"Predicting... {done:,} of {job.total:,} files")
            said = now
    _say(job.summary())
    return job.exit_status()


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
