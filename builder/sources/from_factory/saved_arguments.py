"""The factory's arguments that a checkpoint states. An activation, say, does not show in the weights."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torchcrate.builder.sources.stated.pooling import ARGUMENTS, stated_pooling
from torchcrate.builder.sources.stated.statements import Stated

# These would load other weights or data, or move the model, where training did.
_NOT_ARCHITECTURE = re.compile(
    r"pretrain|weights|checkpoint|ckpt|resume|path|dir|file|device|gpu|cuda|compile"
)


def saved_arguments(
    factory: Callable[..., Any], stated: Stated, given: Mapping[str, Any], class_counts: Collection[str]
) -> dict[str, Any]:
    """Lightning's `hyper_parameters` that the factory takes by name, and any trainer's pooling."""
    try:
        parameters = inspect.signature(factory).parameters
    except ValueError:
        return {}
    saved = stated.section("hyper_parameters")
    found = {}
    for name, parameter in parameters.items():
        if name in given or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            continue
        # With a default, the class count is read from the weights.
        is_optional = parameter.default is not parameter.empty
        if is_optional and (name in class_counts or _NOT_ARCHITECTURE.search(name)):
            continue
        if name.lower() in saved and _is_plain(value := saved[name.lower()]):
            found[name] = value
        elif (
            name in ARGUMENTS and type(parameter.default) is not bool and (pooling := stated_pooling(stated))
        ):
            found[name] = pooling
    return {name: value for name, value in found.items() if value != parameters[name].default}


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(item is None or type(item) in (bool, int, float, str) for item in items)
