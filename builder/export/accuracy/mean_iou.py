"""The mean, over the classes, of the intersection over union of their pixels in all the pictures."""

from collections import Counter
from pathlib import Path

import numpy as np

from torchcrate.builder import cache, progress
from torchcrate.builder.errors import InputError
from torchcrate.builder.export.accuracy import files, mask_labels
from torchcrate.builder.export.accuracy.base import Metric, Result
from torchcrate.builder.export.accuracy.names import Names
from torchcrate.builder.sources.labels.names import loosely
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.tasks import masks
from torchcrate.serving.tasks.base import Answer, scores_shape

_IGNORED = 255
_IGNORED_NAMES = ("ignore", "void", "unlabeled", "unlabelled")


class MeanIou(Metric):
    library = "sklearn"

    def __init__(self, root: Path, info: ModelInfo) -> None:
        super().__init__(root, info)
        found = mask_labels.pairs(root)
        self.pictures, self._masks = list(found), list(found.values())
        self._root, self._names, self._value_names = root, Names(info.labels), mask_labels.value_names(root)
        self._count = max(scores_shape(info)[1], 2)  # one channel tells an object from its background
        if not self._value_names:
            progress.note("VALIDATE has no classes.txt, so the masks' values count as the model's indices.")
        self._pixels: Counter[tuple[int, int]] = Counter()  # by the labelled class and the answered one
        self._ignores_255 = False

    def truth(self) -> object:
        return [cache.file_sha256(mask) for mask in self._masks], self._value_names

    def add(self, at: int, answer: Answer) -> None:
        wanted, found = mask_labels.values_of(file := self._masks[at]), masks.decoded(answer["mask"])
        files.require_same_frame(self.pictures[at], tuple(answer["size"]), wanted.shape, file)
        pairs = wanted.astype(np.uint32) * np.uint32(self._count) + np.asarray(found, np.uint32)
        codes, counts = np.unique(pairs, return_counts=True)
        for code, pixels in zip(codes.tolist(), counts.tolist(), strict=True):
            value, answered = divmod(code, self._count)
            if (index := self._class_of(value, file)) is not None:
                self._pixels[index, answered] += pixels
            elif value == _IGNORED:
                self._ignores_255 = True

    def result(self) -> Result:
        from sklearn.metrics import jaccard_score

        totals: Counter[int] = Counter()
        for (index, _), pixels in self._pixels.items():
            totals[index] += pixels
        if not totals or (self._ignores_255 and set(totals) == {0}):
            raise InputError(
                f"VALIDATE: the masks in {self._root} mark no object: their only values are 0 and those "
                f"that are ignored, such as {_IGNORED}.",
                f"If {_IGNORED} is the object, add a _classes.csv there with the lines "
                f"0,BACKGROUND and {_IGNORED},OBJECT, in the names of LABELS.",
            )
        self._refuse_values_from_one()
        wanted, found = np.array(list(self._pixels)).T
        indices = np.union1d(wanted, found).tolist()
        weights = list(self._pixels.values())
        figures = jaccard_score(wanted, found, labels=indices, average=None, sample_weight=weights)
        return self.mean_of({i: (figure, totals[i]) for i, figure in zip(indices, figures, strict=True)})

    def remark(self, row: Result) -> str:
        return f"{row['total']:,} pixels"

    def _refuse_values_from_one(self) -> None:
        """ADE20K's masks keep 0 for unlabelled pixels, and a part of that set may lack the last value."""
        if self._value_names or self._count <= 2:
            return
        one_above = sum(pixels for (value, found), pixels in self._pixels.items() if value == found + 1)
        if 2 * one_above > self._pixels.total():
            raise InputError(
                f"VALIDATE: most pixels of the masks in {self._root} are one above the model's class, "
                "so their values seem to count from 1.",
                'Name the values in a classes.txt there, one per line from 0, with "ignore" as the first.',
            )

    def _class_of(self, value: int, mask: Path) -> int | None:
        """None for a value that is ignored."""
        if self._value_names:
            file, names = self._value_names
            if value in names:
                is_ignored = loosely(names[value]) in _IGNORED_NAMES and not self._names.like(names[value])
                return None if is_ignored else self._names.index_of(names[value], file)
            problem = f"{file} does not name"
        elif value < self._count:
            return value
        else:
            problem = f"is none of the model's classes, 0 to {self._count - 1}"
        if value == _IGNORED:
            return None
        raise InputError(
            f"VALIDATE: the mask {mask} has the value {value}, which {problem}.",
            f"Name the values in {self._root / 'classes.txt'}, one per line from 0. "
            'The name "ignore" leaves a value out.',
        )
