"""Imports and calls the user's factory."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from torchcrate.builder.errors import InputError, StepError, did_you_mean
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.source_lines import explain
from torchcrate.builder.sources import user_code
from torchcrate.builder.sources.checkpoint.fit import Head
from torchcrate.builder.sources.draft import Draft, of_module
from torchcrate.builder.sources.from_factory.saved_arguments import saved_arguments
from torchcrate.builder.sources.stated import pooling
from torchcrate.builder.sources.stated.statements import Stated

_CLASS_ARGUMENTS = ("num_classes", "n_classes", "nb_classes", "num_labels", "classes")


def imported(where: Path | str) -> ModuleType:
    with _reporting_errors(f"Importing {where}"):
        return user_code.import_source(where)


def draft(
    module: ModuleType, where: Path | str, attribute: str, settings: ModelSettings, stated: Stated | None
) -> tuple[Draft, Head | None]:
    try:
        factory = attrgetter(attribute)(module)
    except AttributeError:
        names = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise InputError(
            f"{where} has no {attribute}.",
            f"{did_you_mean(attribute, names)}Name a function or class that makes the model.",
        ) from None
    given = settings.model_args or {}
    if isinstance(factory, nn.Module) and not given:
        return of_module(factory, "factory"), None
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(
            f"{attribute} in {where} is a {type(factory).__name__}, not a factory.",
            "Name a function or class that makes the model.",
        )
    saved = saved_arguments(factory, stated, given, _CLASS_ARGUMENTS) if stated else {}
    given = saved | given
    parameters = _parameters(factory, attribute, given)
    if stated and parameters.keys() & set(pooling.ARGUMENTS):
        # The factory was told, and only it knows which of its layers the word means.
        stated.facts.pop("pooling", None)

    def build(**more: int) -> nn.Module:
        with _reporting_errors(f"Calling {attribute}"):
            made = factory(**given, **more)
        if not isinstance(made, nn.Module):
            raise InputError(
                f"{attribute} returned a {type(made).__name__}, not a torch.nn.Module.",
                "Return the model itself.",
            )
        return of_module(made, "factory").module

    argument = next((name for name in _CLASS_ARGUMENTS if name in parameters and name not in given), None)
    default = parameters[argument].default if argument else None
    is_count = argument is not None and (default is None or type(default) is int)
    head = Head(default, lambda count: build(**{str(argument): count})) if is_count else None
    made = of_module(build(), "factory")
    if saved:
        listed = ", ".join(f"{name}={value!r}" for name, value in saved.items())
        made.notes.append(f"{attribute} gets {listed}, as the checkpoint states; MODEL_ARGS sets others.")
    return made, head


def _parameters(
    factory: Callable[..., Any], name: str, given: dict[str, Any]
) -> dict[str, inspect.Parameter]:
    try:
        signature = inspect.signature(factory)
    except ValueError:
        return {}
    try:
        signature.bind(**given)
    except TypeError as error:
        raise InputError(
            f"MODEL_ARGS do not fit {name}{signature}: {error}.",
            "Give its arguments by name, as a JSON object.",
        ) from None
    return dict(signature.parameters)


@contextmanager
def _reporting_errors(action: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{action} failed: {explain(error)}",
            "Check the name, install the package beside torchcrate, or put its folder on PYTHONPATH.",
        ) from error
    except (Exception, SystemExit) as error:
        raise StepError(
            f"{action} failed in your model's code: {explain(error)}",
            "Correct the code, or MODEL_ARGS. Keep training code under `if __name__ == '__main__':`.",
        ) from error
