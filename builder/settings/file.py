"""Reading `torchcrate.yaml`."""

import math
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from torchcrate.builder.errors import InputError
from torchcrate.builder.nesting import MAX_DEPTH, written_size
from torchcrate.builder.text import read_text

MAX_FILE_BYTES = 256 << 10
MAX_WRITTEN_SIZE = 1 << 20


def refuse_oversized(what: str, size: float) -> None:
    """`size` is from `written_size`."""
    if size == math.inf:
        raise InputError(
            f"{what} contains itself, or is nested more than {MAX_DEPTH} deep.", "Give plainer values."
        )
    if size > MAX_WRITTEN_SIZE:
        raise InputError(
            f"{what} is larger than the limit of {MAX_WRITTEN_SIZE >> 20} MiB "
            "once its aliases and repeated values are written out.",
            "Keep large data in a file of its own, and give the factory its path.",
        )


def read_settings_file(path: Path) -> dict[str, Any]:
    """Scalars stay text, as from a flag: YAML alone would read `tag: 1.10` as 1.1 and `010` as 8."""
    try:
        document = yaml.compose(read_text(path, MAX_FILE_BYTES), yaml.SafeLoader)
        if document is None:
            return {}
        if not isinstance(document, yaml.MappingNode):
            raise InputError(
                f"{path} is not a list of settings.", "Write one per line, as `model: resnet50`."
            )
        refuse_oversized(str(path), written_size(document, _content))
        values: dict[str, Any] = {}
        for key, node in document.value:
            if (name := str(key.value)) in values:
                raise InputError(
                    f"{path} sets {name} again on line {key.start_mark.line + 1}.", "Remove one of the two."
                )
            # A factory's arguments are the one place where numbers must be numbers.
            typed = name.lower().replace("-", "_").endswith("_args") and isinstance(node, yaml.MappingNode)
            values[name] = SafeConstructor().construct_object(node, deep=True) if typed else _as_text(node)
        return values
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        said = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(
            f"{path} is not valid YAML: {said}", "Write one setting per line, indented with spaces, not tabs."
        ) from error


def _content(item: Any) -> Any:
    return item.value if isinstance(item, yaml.Node) else item


def _as_text(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_as_text(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _as_text(value) for key, value in node.value}
    return None if node.tag.endswith(":null") else node.value
