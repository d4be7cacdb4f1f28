"""An exported model, and the names that follow from it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchcrate.builder.settings.fields import size_text
from torchcrate.serving import runtimes
from torchcrate.serving.folder import ModelFolder, ModelInfo


@dataclass(frozen=True)
class Sample:
    """The picture behind the proof."""

    picture: bytes
    suffix: str
    white_level: float | None = None
    array: bytes | None = None  # a .npy file with the model's input, where a hook made that
    origin: str = ""  # that hook's `file:line`


@dataclass(frozen=True)
class Packages:
    """REQUIREMENTS on this machine. `path` is a folder with those that its environment lacks."""

    requirements: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    path: Path | None = None

    @property
    def environment(self) -> dict[str, str]:
        """For a worker that runs hooks."""
        paths = filter(None, [str(self.path), os.environ.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(paths)} if self.path else {}


@dataclass(frozen=True)
class Export:
    """A verified model folder in the cache.

    `report` is JSON for `report.json`, with at least `device` (where the checks ran), `error` (the largest
    relative one), `tolerance`, and `prediction` (the sample's, as `predict` gives it, less `png`).
    """

    folder: ModelFolder
    report: dict[str, Any]
    packages: Packages = field(default_factory=Packages)


def _variant(info: ModelInfo) -> list[str]:
    defaults = ("fp32", runtimes.formats()[0])
    extras = [word for word in (info.precision, info.format, info.runtime) if word and word not in defaults]
    return [info.device, size_text(info.recipe.size), str(info.batch_size), *extras]


def folder_name(info: ModelInfo) -> str:
    return "_".join([info.name, *_variant(info)])


def default_tag(info: ModelInfo) -> str:
    return "-".join(_variant(info))
