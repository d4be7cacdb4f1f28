"""YAML in which Kubernetes and PyYAML agree on what is text."""

import re
import sys
from collections.abc import Iterable

import yaml

from torchcrate.builder.kubernetes.workload import Object

_PLAIN = re.compile(r"[A-Za-z/][-A-Za-z0-9/._@:]*")
_KEYWORDS = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    """Quote all but plain words: Kubernetes reads `y`, `1e3` and `0o7` as values, though PyYAML does not."""
    plain = _PLAIN.fullmatch(text) and text.lower() not in _KEYWORDS
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')


_Dumper.add_representer(str, _text)


def to_yaml(documents: Iterable[Object]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=sys.maxsize)


class _Loader(yaml.SafeLoader):
    pass


# Kubernetes' tools leave `=` and `<<` unquoted, and PyYAML gives them meanings of their own.
for _tag in ("value", "merge"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def from_yaml(text: str) -> list[Object]:
    """Read what kubectl wrote."""
    return list(yaml.load_all(text, _Loader))
