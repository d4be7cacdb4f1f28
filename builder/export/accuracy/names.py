"""Matches a validation set's classes to the model's by name. Positions would hide a wrong label order."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from torchcrate.builder.errors import InputError, did_you_mean
from torchcrate.builder.sources.labels.imagenet import synset_classes
from torchcrate.builder.sources.labels.names import SYNSET, loosely


class Names:
    def __init__(self, labels: Sequence[str] | None) -> None:
        self.labels = labels or ()
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._loose: dict[str, list[int]] = defaultdict(list)
        for index, label in enumerate(self.labels):
            self._exact[label].append(index)
            self._loose[loosely(label)].append(index)

    def like(self, name: str) -> list[int]:
        return self._exact.get(name) or self._loose.get(loosely(name), [])

    def index_of(self, name: str, file: Path) -> int:
        """The one class that `file` means by this name."""
        if not self.labels:
            raise InputError(
                f"VALIDATE: {file} names its classes, and the model's classes have no names. "
                "Their numbers may count differently, so they are not compared.",
                "Set LABELS to the model's class names.",
            )
        if len(alike := self.like(name)) > 1:
            raise InputError(
                f"VALIDATE: the class {name!r} in {file} could be any of the model's classes {alike}.",
                "Give them different names in LABELS.",
            )
        if not alike:
            raise InputError(
                f"VALIDATE: the class {name!r} in {file} is none of the model's {len(self.labels)} classes.",
                f"{did_you_mean(name, self.labels)}Name each class there as it is named in LABELS.",
            )
        return alike[0]


def folder_indices(
    folders: list[str], labels: Sequence[str] | None, count: int, root: Path
) -> dict[str, int]:
    """The class of each folder, which has a class's name, its ImageNet synset or its index."""
    names, indices = Names(labels), {}
    synsets = synset_classes(names.labels) if any(map(SYNSET.fullmatch, folders)) else {}
    for name in folders:
        if len(alike := names.like(name)) > 1:
            raise InputError(
                f"The folder {root / name} could be any of the classes {alike}.",
                "Name it by its class's index.",
            )
        if alike:
            indices[name] = alike[0]
        elif name in synsets:
            indices[name] = synsets[name]
        elif re.fullmatch("[0-9]{1,9}", name) and int(name) < count:
            indices[name] = int(name)
        else:
            raise InputError(
                f"The folder {root / name} is none of the model's {count} classes.",
                f"{did_you_mean(name, names.labels)}"
                "Name each folder as its class is named in LABELS, or by its index.",
            )
    return indices
