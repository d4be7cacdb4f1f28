"""Class names in lists and dicts: a parsed file, a configuration, or part of a checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchcrate.builder.nesting import MAX_DEPTH, written_size
from torchcrate.builder.sources.labels.names import (
    FOLDER_HEADINGS,
    INDEX_HEADINGS,
    NAME_HEADINGS,
    SYNSET,
    Labels,
    heading_at,
    index_of,
    numbered,
    refuse,
)
from torchcrate.builder.text import MAX_TEXT_BYTES

_BY_OUTPUT = ("id2label", "idx_to_class", "label2id", "class_to_idx", "label_names")
# The last five lead to the names in Hugging Face's dataset_info.json, and in Datumaro's and MMEngine's files.
_WRAPPERS = (
    *_BY_OUTPUT,
    *("labels", "classes", "names", "class_names", "categories", "thing_classes", "object_type_names"),
    *("features", "label", "dataset_info", "metainfo", "dataset_meta"),
)
_COUNTS = ("nc", "num_classes", "num_labels")
_BULK = ("images", "annotations")


def from_value(value: Any) -> Labels:
    if isinstance(value, dict) and "categories" in value:
        value = {key: item for key, item in value.items() if key not in _BULK}
    if written_size(value) > MAX_TEXT_BYTES:
        refuse(f"it is nested more than {MAX_DEPTH} deep, or larger than {MAX_TEXT_BYTES >> 20} MiB")
    return _from_value(value)


def _from_value(value: Any) -> Labels:
    if isinstance(value, dict):
        wrapper = next((key for key in _WRAPPERS if isinstance(value.get(key), list | tuple | dict)), None)
        return _from_config(value, wrapper) if wrapper else _from_map(value)
    if not isinstance(value, list | tuple):
        refuse("it holds neither a list nor a map")
    if value and all(isinstance(item, dict) for item in value):
        return _from_records(value)
    return Labels(tuple(_name(item) for item in value))


def _from_config(config: dict[Any, Any], wrapper: str) -> Labels:
    found = _from_value(config[wrapper])
    if wrapper in ("label2id", "class_to_idx") and isinstance(config[wrapper], dict):
        found = numbered([(index, _name(name)) for name, index in config[wrapper].items()])
    count = len(found.names)
    for key in _COUNTS:
        # `num_classes` may or may not count a background.
        allowed = (count,) if key == "nc" else (count - 1, count, count + 1)
        if index_of(config.get(key)) not in (None, *allowed):
            refuse(f"it says {key}: {config[key]}, and lists {count} names")
    rest = {key: item for key, item in config.items() if key not in _WRAPPERS}
    return replace(found, is_by_output=found.is_by_output or wrapper in _BY_OUTPUT, config=rest)


def _from_map(value: dict[Any, Any]) -> Labels:
    # Classes may be called 1, 2, 3: a JSON number is an index before a key is.
    is_reversed = all(type(index) is int for index in value.values()) and not any(
        type(key) is int for key in value
    )
    if not is_reversed and all(index_of(key) is not None for key in value):
        return numbered([(key, _name(name)) for key, name in value.items()])
    if all(SYNSET.fullmatch(str(key)) and index_of(name) is None for key, name in value.items()) and value:
        return Labels(tuple(map(_name, value.values())), folders=tuple(value))
    if 2 * sum(index_of(index) is None for index in value.values()) >= len(value) > 0:
        keys = ", ".join(map(str, list(value)[:4]))[:60]
        refuse(f"it has no list of classes under a key such as names or id2label, only the keys {keys}")
    return numbered([(index, _name(name)) for name, index in value.items()])


def _name(value: Any) -> str:
    # Keras writes ImageNet's classes as [WordNet ID, name].
    if isinstance(value, list) and len(value) == 2 and SYNSET.fullmatch(str(value[0])):
        value = value[1]
    if type(value) not in (str, int):
        refuse(f"{str(value)[:40]} is not a name")
    return str(value).strip()


def _from_records(records: Sequence[dict[Any, Any]]) -> Labels:
    keys = [str(key) for key in records[0]]
    name = heading_at(keys, NAME_HEADINGS)
    if name is None and "title" in keys:  # Supervisely
        name = keys.index("title")
    if name is None:
        refuse("its entries have no 'name' or 'label'")
    names = [_name(record.get(keys[name])) for record in records]
    if (index := heading_at(keys, INDEX_HEADINGS)) is not None:
        return numbered(
            [(record.get(keys[index]), each) for record, each in zip(records, names, strict=True)]
        )
    if (folder := heading_at(keys, FOLDER_HEADINGS)) is not None:
        return Labels(tuple(names), folders=tuple(_name(record.get(keys[folder])) for record in records))
    return Labels(tuple(names))
