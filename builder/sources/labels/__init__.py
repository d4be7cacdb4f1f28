"""Class names from a file, as data sets, trainers, editors and spreadsheets write them."""

import csv
import re
from pathlib import Path
from typing import Any

from torchcrate.builder.errors import InputError
from torchcrate.builder.sources.labels import documents
from torchcrate.builder.sources.labels.lines import from_lines
from torchcrate.builder.sources.labels.names import Labels, Unreadable, refuse
from torchcrate.builder.sources.labels.values import from_value
from torchcrate.builder.text import read_text

_FORMS = "Write one name a line, or CSV with the columns index and name, or a JSON or YAML list or map."
_NOT_NAMES = (".py", ".ipynb", ".toml", ".ini", ".cfg", ".data", ".md", ".html", ".jsonl", ".m", ".prototxt")
_YAML = re.compile(
    r"^(?:(?:names|classes|labels|class_names) *:(?: *[\[{].*| *)|nc: *\d+ *|---)$|\A\s*- ", re.M
)


def read_label_file(path: Path) -> Labels:
    """The names as the file has them. Which output each stands for may depend on the model."""
    text = read_text(path).replace("\ufeff", "")
    try:
        return _parsed(text, path.suffix.lower())
    except (Unreadable, csv.Error) as error:
        raise InputError(f"LABELS={path}: {error}.", _FORMS) from None


def labels_from(value: Any) -> tuple[str, ...]:
    """From a list, or a map in either direction. Raises ValueError."""
    return from_value(value).in_order()


def _parsed(text: str, suffix: str) -> Labels:
    if suffix in (".yaml", ".yml"):
        return from_value(documents.parse_yaml(text))
    if suffix == ".json":
        return from_value(documents.parse_json(text))
    if re.match(r'\s*(\{|\[\s*["\'\[{\]])', text):
        return from_value(documents.parse_literal(text))
    if suffix == ".pbtxt" or re.search(r"^ *item *:? *\{", text, re.M):
        return from_value(documents.parse_label_map(text))
    if suffix == ".xml" or re.match(r"\s*<(\?xml|!DOCTYPE|annotations?>|View|html)", text, re.I):
        return from_value(documents.parse_xml(text))
    if suffix in _NOT_NAMES:
        refuse(f"names are not read from a {suffix} file")
    if _YAML.search(text):
        return from_value(documents.parse_yaml(text))
    return from_lines(text, is_table=suffix in (".csv", ".tsv"))
