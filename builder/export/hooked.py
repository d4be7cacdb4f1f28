"""Adds the user's hooks and requirements to an export. The hooks run only in workers of their own.

The model is exported for what `preprocess` makes of the sample, and knows nothing else of the hooks. So an
edit that leaves that input alone needs no new export.
"""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchcrate.builder import cache, progress, worker
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.export.types import Export, Packages, Sample
from torchcrate.serving.errors import HookError
from torchcrate.serving.folder import ModelFolder

_RUNS = "torchcrate.builder.export.hook_runs"


def export(
    hooks: Path | None, packages: Packages, sample: Sample, model: Callable[[Sample], Export]
) -> Export:
    """`model` exports the model for a sample."""
    if hooks and hooks.suffix != ".py":
        raise InputError(f"HOOKS={hooks} is not a Python file.", "Give a file whose name ends in .py.")

    def call(function: str, *arguments: object, **environment: str) -> Any:
        try:
            with progress.step(f"Running {hooks}" if hooks else "Recording REQUIREMENTS"):
                return worker.call(f"{_RUNS}:{function}", *arguments, **packages.environment, **environment)
        except HookError as error:
            raise StepError(str(error), f"Correct {hooks}.") from error

    with tempfile.TemporaryDirectory(".partial", dir=cache.folder("models")) as scratch:
        made = Path(scratch)
        # The hooks run from a copy, as in the image: away from their neighbours, and safe from an edit.
        copy = hooks and Path(shutil.copyfile(hooks, made / hooks.name))
        seen = call("seen_by_model", copy, sample) if copy else sample
        plain = model(seen)
        report, notes = call("attach", plain, copy, packages, sample, seen, made)
        if copy:
            call("replay", made, PYTHONHASHSEED="1")  # a server's seed differs too, and orders its sets
        files = ModelFolder.open(made).companions

        def fill(path: Path) -> None:
            cache.require_space(path, plain.folder.model_file.stat().st_size, "the model file")
            for file in (plain.folder.model_file, *files):
                shutil.copyfile(file, path / file.name)

        key = cache.key_of({file.name: cache.file_sha256(file) for file in (plain.folder.model_file, *files)})
        folder = ModelFolder.open(cache.entry("models", cache.key_of("hooked", key), fill))
    for note in notes:
        progress.note("%s", note)
    return Export(folder, {**plain.report, **report, "notes": [*plain.report["notes"], *notes]}, packages)
