"""Parsers that turn a structured label file into plain lists and dicts."""

import ast
import json
import re
from typing import Any
from xml.etree import ElementTree

import yaml

from torchcrate.builder.nesting import written_size
from torchcrate.builder.sources.labels.names import Unreadable, refuse
from torchcrate.builder.text import MAX_TEXT_BYTES

_STRING = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
_TOKEN = re.compile(rf"#.*|{_STRING}|[{{}}]|[\w.+-]+|[^\s:,;]")


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    seen: dict[Any, Any] = {}
    for key, value in pairs:
        if key in seen:
            refuse(f"the key {key!r} comes twice")
        seen[key] = value
    return seen


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except Unreadable:
        raise
    except (ValueError, RecursionError) as error:
        refuse(f"it is not valid JSON ({error})")


def parse_literal(text: str) -> Any:
    """JSON, or a list or dict as Python prints it."""
    try:
        return parse_json(text)
    except Unreadable as unreadable:
        try:
            node = ast.parse(text.strip(), mode="eval").body
            if isinstance(node, ast.Dict):
                _without_repeats([(ast.literal_eval(key), None) for key in node.keys if key])
            return ast.literal_eval(node)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise unreadable from None


def parse_yaml(text: str) -> Any:
    """Scalars stay text: YAML alone would read the classes `no` as False and `010` as 8."""
    try:
        document = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        said = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        refuse(f"it is not valid YAML ({said})")
    if written_size(document, lambda item: getattr(item, "value", item)) > MAX_TEXT_BYTES:
        refuse("its aliases are too large or too deep to write out")
    return _plain(document) if document else []


def _plain(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _without_repeats([(str(key.value), _plain(value)) for key, value in node.value])
    return node.value


def parse_label_map(text: str) -> list[dict[str, str]]:
    """The items of a TensorFlow label map. Blocks inside an item, such as keypoints, are passed over."""
    items: list[dict[str, str]] = []
    depth, key = 0, None
    for token in _TOKEN.findall(text):
        if token in ("{", "}"):
            depth, key = depth + (1 if token == "{" else -1), None
            if token == "{" and depth == 1:
                items.append({})
        elif token in ("'", '"') or depth < 0:
            refuse("its quotes or braces do not pair up")
        elif token.startswith("#") or depth != 1:
            continue
        elif key is None:
            key = token
        else:
            items[-1][key], key = _unquoted(token), None
    if depth:
        refuse("its quotes or braces do not pair up")
    return [
        {"id": item.get("id", ""), "name": item.get("display_name", item.get("name", ""))} for item in items
    ]


def _unquoted(token: str) -> str:
    """Protocol buffers escape the bytes of UTF-8."""
    if token[0] not in "'\"":
        return token
    try:
        return token[1:-1].encode().decode("unicode_escape").encode("latin-1").decode()
    except UnicodeError:
        refuse(f"{token[:40]} has an escape that is not UTF-8")


def parse_xml(text: str) -> list[str]:
    """The labels of a CVAT export, or of a Label Studio configuration."""
    if "<!DOCTYPE" in text.upper():
        refuse("it is a web page or has a DOCTYPE; if it was downloaded, take the raw file")
    try:
        root = ElementTree.fromstring(text.strip())
    except ElementTree.ParseError as error:
        refuse(f"it is not valid XML ({error})")
    if (listed := root.find(".//labels")) is not None:
        # A skeleton's points are labels too, with the skeleton as their parent.
        return [label.findtext("name", "") for label in listed if not label.findtext("parent")]
    groups = [group for group in root.iter() if any(item.tag in ("Label", "Choice") for item in group)]
    if len(groups) != 1:
        refuse("this XML holds no single list of labels, as a CVAT export does")
    return [item.get("value", "") for item in groups[0] if item.tag in ("Label", "Choice")]
