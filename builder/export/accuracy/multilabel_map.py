"""The mean, over the classes, of the average precision with which their scores rank the pictures."""

from collections import Counter
from pathlib import Path

import numpy as np

from torchcrate.builder import cache, progress
from torchcrate.builder.errors import InputError
from torchcrate.builder.export.accuracy import box_labels, files
from torchcrate.builder.export.accuracy.base import Metric, Result
from torchcrate.builder.export.accuracy.names import Names, folder_indices
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.tasks.base import EVERYTHING, Answer, Options, scores_shape

_Tags = dict[Path, set[int]]


class MultilabelMap(Metric):
    library = "sklearn"

    def __init__(self, root: Path, info: ModelInfo) -> None:
        super().__init__(root, info)
        tags = _read(root, info)
        self.pictures, self._tags = list(tags), list(tags.values())
        counts = Counter(index for each in self._tags for index in each)
        # Any scores would be perfect for a class that every picture has.
        self._totals = {index: count for index, count in counts.items() if count < len(tags)}
        if not self._totals:
            raise InputError(
                f"VALIDATE={root} has no class that is in some of its pictures and not in others.",
                "Add labelled pictures with and without each class.",
            )
        if left_out := len(counts) - len(self._totals):
            progress.warn("VALIDATE: %d class(es) are in every picture, so they are not measured.", left_out)
        self._scores: list[np.typing.NDArray[np.float32]] = []

    def options(self) -> Options:
        return EVERYTHING

    def truth(self) -> object:
        return [sorted(each) for each in self._tags]

    def add(self, at: int, answer: Answer) -> None:
        scores = {item["index"]: item["score"] for item in answer["predictions"]}
        self._scores.append(np.array([scores[index] for index in self._totals], np.float32))

    def result(self) -> Result:
        from sklearn.metrics import average_precision_score

        columns = np.stack(self._scores, axis=1)
        return self.mean_of(
            {
                index: (average_precision_score([index in each for each in self._tags], scores), total)
                for (index, total), scores in zip(self._totals.items(), columns, strict=True)
            }
        )

    def remark(self, row: Result) -> str:
        return f"{row['total']} pictures"


def _read(root: Path, info: ModelInfo) -> _Tags:
    names = Names(info.labels)
    tables = [root] if root.suffix.lower() == ".csv" else sorted(root.glob("[!.]*.csv"))
    if table := files.the_one(tables, "the labels"):
        return _from_table(table, names)
    if labelled := box_labels.read(root, names):
        return {each.picture: {box.category for box in each.boxes} for each in labelled}
    folders = files.by_class_folder(root)
    indices = folder_indices(list(folders), info.labels, scores_shape(info)[1], root)
    first: dict[str, Path] = {}
    tags: _Tags = {}
    for name, pictures in folders.items():
        for picture in pictures:
            tags.setdefault(first.setdefault(cache.file_sha256(picture), picture), set()).add(indices[name])
    return tags


def _from_table(file: Path, names: Names) -> _Tags:
    heading, *rows = files.table_of(file) or [[]]
    remedy = "Give a heading, a first column of file names, and a column of 0 and 1 for each class."
    tags: _Tags = {}
    indices: dict[str, int] = {}
    for name, *cells in rows:
        if len(cells) != len(heading) - 1 or not set(cells) <= {"0", "1", "0.0", "1.0"}:
            raise InputError(f"VALIDATE: the row of {name!r} in {file} is not 0 or 1 for each class.", remedy)
        places = (folder / name for folder in (file.parent, file.parent / "images"))
        if (picture := next(filter(Path.is_file, places), None)) is None:
            raise InputError(
                f"VALIDATE: {file} lists {name!r}, which does not exist.",
                "Put the pictures beside that file, or in a folder called images there.",
            )
        if picture in tags:
            raise InputError(f"VALIDATE: {file} lists {name!r} twice.", "Give each picture one row.")
        present = [column for column, cell in zip(heading[1:], cells, strict=True) if float(cell)]
        # Roboflow marks a picture without any class as "Unlabeled".
        present = [column for column in present if column != "Unlabeled" or names.like(column)]
        indices |= {column: names.index_of(column, file) for column in present if column not in indices}
        tags[picture] = {indices[column] for column in present}
    return tags
