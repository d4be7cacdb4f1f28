"""Top-1 accuracy, from one subfolder for each class."""

from collections import Counter
from pathlib import Path

from torchcrate.builder import progress
from torchcrate.builder.export.accuracy import files, names
from torchcrate.builder.export.accuracy.base import Metric, Result
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.tasks.base import Answer, Options, scores_shape
from torchcrate.serving.tasks.classes import named


class Top1(Metric):
    def __init__(self, root: Path, info: ModelInfo) -> None:
        super().__init__(root, info)
        found, count = files.by_class_folder(root), scores_shape(info)[1]
        if not info.labels and len(found) == count:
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
        self._answers[self._folders[at]][answer["predictions"][0]["index"]] += 1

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
            "index": index,
            "accuracy": answers[index] / answers.total(),
            "correct": answers[index],
            "total": answers.total(),
            "mistaken_for": None if mistake is None else named(mistake, self.info.labels)["label"],
        }
