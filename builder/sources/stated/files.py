"""The configuration files that state something: LABELS, and a config.json beside the weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources.labels import read_label_file
from torchcrate.builder.sources.labels.documents import parse_json
from torchcrate.builder.text import read_text

# timm and transformers save a folder with one of these and its config.json.
_SAVED_WITH_A_CONFIG = ("model.safetensors", "pytorch_model.bin")


def labels_config(settings: ModelSettings) -> Mapping[str, Any]:
    return read_label_file(settings.labels).config if settings.labels else {}


def config_beside(weights: Path | None) -> Any:
    if weights is None or weights.name not in _SAVED_WITH_A_CONFIG:
        return None
    if not (path := weights.with_name("config.json")).is_file():
        return None
    try:
        return parse_json(read_text(path))
    except ValueError as error:
        raise InputError(f"{path} belongs to {weights.name}, and {error}.", "Correct or remove it.") from None


def fingerprint(settings: ModelSettings) -> str:
    return repr(
        [read_label_file(settings.labels) if settings.labels else None, config_beside(settings.checkpoint)]
    )
