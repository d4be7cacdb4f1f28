"""Top-1 accuracy, from one subfolder for each class."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError
from torchcrate.builder.export.accuracy import files, names
from torchcrate.builder.export.accuracy.base import Metric, Result
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.tasks.base import Answer, Options, scores_shape
from torchcrate.serving.tasks.classes import named

_ABSENT, _THRESHOLD = -1, 0.5  # for a model with one score


class Top1(Metric):
    def __init__(self, root: Path, info: ModelInfo) -> None:
        super().__init__(root, info)
        found, count = files.by_class_folder(root), scores_shape(info)[1]
        self._has_one_score = count == 1
        if self._has_one_score:
            self._indices = _two_sides(list(found), info.labels, root)
        elif not info.labels and len(found) == count:
            progress.note(
                "The classes have no names, so the folders count in sorted order, as in ImageFolder."
            )
            self._indices = {name: index for index, name in enumerate(found)}
        else:
            self._indices = names.folder_indices(list(found), info.labels, count, root)
        self.pictures = [file for pictures in found.values() for file in pictures]
        self._folders = [name for name, pictures in found.items() for _ in pictures]
        self._answers: dict[str, Counter[int]] = {name: Counter() for name in found}

    def options(self) -> Options:
        return Options(top_k=1)

    def truth(self) -> object:
        return self._folders, self._indices

    def add(self, at: int, answer: Answer) -> None:
        best = answer["predictions"][0]
        if self._has_one_score and best["index"]:
            raise ValueError("a hook has made classes of its own")
        is_absent = self._has_one_score and best["score"] < _THRESHOLD
        self._answers[self._folders[at]][_ABSENT if is_absent else best["index"]] += 1

    def result(self) -> Result:
        classes = [self._tally(name, answers) for name, answers in self._answers.items()]
        correct = sum(each["correct"] for each in classes)
        return {"accuracy": correct / len(self.pictures), "correct": correct, "classes": classes}

    def remark(self, row: Result) -> str:
        mistake = f", most often mistaken for {row['mistaken_for']}" if row["mistaken_for"] else ""
        return f"{row['correct']} of {row['total']}{mistake}"

    def _tally(self, name: str, answers: Counter[int]) -> Result:
        index = self._indices[name]
        mistake = next((other for other, _ in answers.most_common() if other != index), None)
        return {
            "label": name,
            "index": None if index == _ABSENT else index,
            "accuracy": answers[index] / answers.total(),
            "correct": answers[index],
            "total": answers.total(),
            "mistaken_for": None if mistake is None else self._label(mistake),
        }

    def _label(self, index: int) -> str:
        if self._has_one_score:
            return next((name for name, at in self._indices.items() if at == index), "the other class")
        return str(named(index, self.info.labels)["label"])


def _two_sides(folders: list[str], labels: Sequence[str] | None, root: Path) -> dict[str, int]:
    """A lone output is always the best one, so its score decides between its class and the other."""
    present = list(filter(names.Names(labels).like, folders)) if labels else folders[1:]
    if len(folders) > 2 or len(present) != 1:
        raise InputError(
            f"The model has one score, and the folders of {root} do not say which pictures have its class.",
            "Use two folders, and give LABELS the name of the one for which the score is high.",
        )
    if not labels:
        progress.note("The class has no name, so a high score counts as the second folder, %s.", present[0])
    return {name: 0 if name in present else _ABSENT for name in folders}
