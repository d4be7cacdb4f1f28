"""The user's own models: from a factory, a TorchScript file or memory."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

from torch import nn

from torchcrate.builder.errors import InputError, StepError, did_you_mean
from torchcrate.builder.model.blame import explain
from torchcrate.builder.model.checkpoint.fit import Head
from torchcrate.builder.model.checkpoint.read import load_script
from torchcrate.builder.model.sources import recipes, spec, user_code
from torchcrate.builder.model.sources.draft import Draft
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.serving.errors import FolderError
from torchcrate.serving.folder import ModelFolder

_CLASS_ARGUMENTS = ("num_classes", "n_classes", "nb_classes", "num_labels", "classes")


def of_module(module: nn.Module, source: str) -> Draft:
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(
        module, "_orig_mod"
    ):
        module = getattr(module, "_orig_mod", None) or module.module  # type: ignore[assignment]
    return Draft(module, source, recipe=recipes.from_timm(getattr(module, "pretrained_cfg", {})))


def of_file(path: Path) -> Draft:
    module = load_script(path)
    with suppress(FolderError):
        info = ModelFolder.open(path).info
        if info.file == path.name:
            weights = info.weights
            return Draft(module, weights.source, weights.licence, info.task, info.recipe, True, info.labels)
    return Draft(module, "torchscript")


def of_factory(source: spec.Factory, settings: ModelSettings) -> tuple[Draft, Head | None]:
    with _blamed(f"Importing {source.where}"):
        module = user_code.import_source(source.where)
    try:
        factory = attrgetter(source.attribute)(module)
    except AttributeError:
        names = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise InputError(
            f"{source.where} has no {source.attribute}.",
            f"{did_you_mean(source.attribute, names)}Name a function or class that makes the model.",
        ) from None
    given = settings.model_args or {}
    if isinstance(factory, nn.Module) and not given:
        return of_module(factory, "factory"), None
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(
            f"{source.attribute} in {source.where} is a {type(factory).__name__}, not a factory.",
            "Name a function or class that makes the model.",
        )
    parameters = _parameters(factory, source.attribute, given)

    def build(**more: int) -> nn.Module:
        with _blamed(f"Calling {source.attribute}"):
            made = factory(**given, **more)
        if not isinstance(made, nn.Module):
            raise InputError(
                f"{source.attribute} returned a {type(made).__name__}, not a torch.nn.Module.",
                "Return the model itself.",
            )
        return of_module(made, "factory").module

    argument = next((name for name in _CLASS_ARGUMENTS if name in parameters and name not in given), None)
    default = parameters[argument].default if argument else None
    is_count = argument is not None and (default is None or type(default) is int)
    head = Head(default, lambda count: build(**{str(argument): count})) if is_count else None
    return of_module(build(), "factory"), head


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
def _blamed(action: str) -> Iterator[None]:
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
