"""Unpickles a whole model, and finds it among whatever was saved beside it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from torchcrate.builder.errors import InputError
from torchcrate.builder.sources import user_code
from torchcrate.builder.sources.checkpoint.select import is_averaged, listing
from torchcrate.builder.sources.checkpoint.unpickle import unpickle
from torchcrate.builder.sources.draft import Draft, of_module


def draft(path: Path, model_class: str, key: str | None) -> Draft:
    """`key` names the model in a file that holds several."""
    user_code.reach_beside(path)
    user_code.keep_offline()
    try:
        content = unpickle(path, allow_code=True)
    except InputError as error:
        if isinstance(cause := error.__cause__, ImportError | AttributeError):
            raise _not_importable(path, model_class, cause) from cause
        raise
    return of_module(content if isinstance(content, nn.Module) else _chosen(content, path, key), "checkpoint")


def _chosen(content: Any, path: Path, key: str | None) -> nn.Module:
    """Only the top level counts: deeper down lie parts, such as a backbone among a trainer's arguments."""
    entries = dict(enumerate(content)) if isinstance(content, list | tuple) else content
    models = {
        str(name): value
        for name, value in (entries.items() if isinstance(entries, Mapping) else ())
        if isinstance(value, nn.Module) and list(value.parameters())
    }
    if not models:
        raise InputError(
            f"{path} holds no whole model, alone or as an entry of a dict or list.",
            f"If it holds weights, name the architecture too: MODEL=file.py:factory CHECKPOINT={path}.",
        )
    if named := [model for name, model in models.items() if name == key]:
        return named[0]
    trained = [model for name, model in models.items() if not is_averaged(name)] or list(models.values())
    if len(trained) > 1:
        raise InputError(f"{path} holds several models.", f"Set CHECKPOINT_KEY to one of: {listing(models)}")
    return trained[0]


def _not_importable(path: Path, model_class: str, cause: ImportError | AttributeError) -> InputError:
    # The worker is this process's `__main__`, and its name would mean nothing to the user.
    if isinstance(cause, AttributeError) and "torchcrate.builder.worker" in str(cause):
        module, _, name = model_class.rpartition(".")
        factory = name if module == "__main__" else "FACTORY"
        return InputError(
            f"{path} holds a {name}, and not its code. That lies in the script that saved the file: "
            f"{str(cause).partition(' on <module')[0]}.",
            f"Name the script: MODEL=train.py:{factory} CHECKPOINT={path} ALLOW_PICKLE=1.",
        )
    return InputError(
        f"{path} holds a {model_class}, and not its code, which cannot be imported: {cause}.",
        "Run from the folder that training ran in, put that folder on PYTHONPATH, or install the package, "
        "in the version that saved the file.",
    )
