"""An exported model, and the names that follow from it."""

from dataclasses import dataclass
from typing import Any

from torchcrate.builder.settings.fields import size_text
from torchcrate.serving import runtimes
from torchcrate.serving.folder import ModelFolder, ModelInfo


@dataclass(frozen=True)
class Export:
    """A verified model folder in the cache.

    `report` is JSON for `report.json`, with at least `device` (where the checks ran), `error` (the largest
    relative one), `tolerance`, and `prediction` (the sample's, as `predict` gives it).
    """

    folder: ModelFolder
    report: dict[str, Any]


def _variant(info: ModelInfo) -> list[str]:
    defaults = ("fp32", runtimes.formats()[0])
    extras = [word for word in (info.precision, info.format, info.runtime) if word and word not in defaults]
    return [info.device, size_text(info.recipe.size), str(info.batch_size), *extras]


def folder_name(info: ModelInfo) -> str:
    return "_".join([info.name, *_variant(info)])


def default_tag(info: ModelInfo) -> str:
    return "-".join(_variant(info))
