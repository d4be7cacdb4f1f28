"""Reading `torchcrate.yaml`."""

from pathlib import Path
from typing import Any

import yaml

from torchcrate.builder.errors import InputError
from torchcrate.builder.text import read_text


def read_settings_file(path: Path) -> dict[str, Any]:
    """Scalars stay text, as from a flag: YAML alone would read `tag: 1.10` as 1.1 and `010` as 8."""
    loader = None
    try:
        loader = yaml.SafeLoader(read_text(path))
        document = loader.get_single_node()
        if document is None:
            return {}
        if not isinstance(document, yaml.MappingNode):
            raise InputError(f"{path} is not a list of settings.", "Write one a line, as `model: resnet50`.")
        values: dict[str, Any] = {}
        for key, node in document.value:
            if (name := str(key.value)) in values:
                raise InputError(
                    f"{path} sets {name} again on line {key.start_mark.line + 1}.", "Remove one of the two."
                )
            # A factory's arguments are the one place where numbers must be numbers.
            typed = name.lower().replace("-", "_").endswith("_args") and isinstance(node, yaml.MappingNode)
            values[name] = loader.construct_object(node, deep=True) if typed else _as_text(node)
        return values
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        said = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(
            f"{path} is not valid YAML: {said}", "Write one setting a line, indented with spaces, not tabs."
        ) from error
    finally:
        if loader:
            loader.dispose()


def _as_text(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_as_text(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _as_text(value) for key, value in node.value}
    return None if node.tag.endswith(":null") else node.value
