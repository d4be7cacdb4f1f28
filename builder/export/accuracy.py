"""The accuracy gate: agreeing with itself does not show that a model has the right recipe or label order."""

import re
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from torchcrate.builder import cache, progress, worker
from torchcrate.builder.errors import InputError, StepError, did_you_mean
from torchcrate.builder.export.types import Export
from torchcrate.builder.settings.gate import GateSettings
from torchcrate.preprocessing.errors import PictureError
from torchcrate.serving import runtimes, tasks
from torchcrate.serving.folder import ModelFolder, ModelInfo

# HEIC is listed so that it is refused by name rather than passed over.
_PICTURES = re.compile(r"\.(jpe?g|jfif|png|webp|avif|tiff?|bmp|gif|p[bgpn]m|hei[cf])", re.I)
_CLASSES_SHOWN = 30


def gate(export: Export, settings: GateSettings) -> dict[str, Any] | None:
    """Measure top-1 accuracy on VALIDATE, if it is set. Raises StepError below MIN_ACCURACY."""
    if (root := settings.validate_folder) is None:
        return None
    info = export.folder.info
    if tasks.named(info.task).metric != "top-1":
        raise InputError(
            f"VALIDATE measures classifiers, and this model's task is {info.task}.",
            "Leave VALIDATE out, or if the outputs are class scores, set LABELS or TASK=classification.",
        )
    pictures = _pictures(root)
    indices = _class_indices(list(pictures), info, root)
    answers = iter(_answers(export.folder, [file for files in pictures.values() for file in files]))
    classes = [
        _tally(name, indices[name], Counter(next(answers) for _ in files), info)
        for name, files in pictures.items()
    ]
    correct, total = (sum(each[key] for each in classes) for key in ("correct", "total"))
    minimum = settings.min_accuracy
    progress.note("Accuracy: %s (%d of %d)\n%s", _percent(correct / total), correct, total, _table(classes))
    if minimum is not None and correct / total < minimum:
        raise StepError(
            f"The accuracy on {root} is {_percent(correct / total)} ({correct} of {total}), "
            f"below MIN_ACCURACY={minimum:g}. Nothing was tagged or pushed.",
            "Check the order of LABELS, and that IMAGE_SIZE, RESIZE, MEAN and STD match your training.",
        )
    return {
        "accuracy": correct / total,
        "correct": correct,
        "total": total,
        "minimum": minimum,
        "classes": classes,
    }


def _pictures(root: Path) -> dict[str, list[Path]]:
    pictures = {}
    others = [file for file in root.glob("[!.]*") if not file.is_dir()]
    for folder in sorted(root.glob("[!.]*")):
        if not folder.is_dir() or folder.name == "__MACOSX":
            continue
        files = [
            file
            for file in sorted(folder.rglob("*"))
            if not file.is_dir() and not any(part.startswith(".") for part in file.relative_to(folder).parts)
        ]
        others += [file for file in files if not _PICTURES.fullmatch(file.suffix)]
        if found := [file for file in files if _PICTURES.fullmatch(file.suffix)]:
            pictures[folder.name] = found
        else:
            progress.warn("%s holds no pictures, so that class is not measured.", folder)
    if not pictures:
        raise InputError(f"VALIDATE={root} holds no pictures.", "Put them in one subfolder for each class.")
    if others:
        progress.note(
            "VALIDATE: passed over %d file(s) that are no class's pictures, such as %s.",
            len(others),
            others[0],
        )
    return pictures


def _class_indices(folders: list[str], info: ModelInfo, root: Path) -> dict[str, int]:
    """By name, never by position where the classes have names: that would hide a wrong label order."""
    count = info.outputs[0].shape[1] if info.labels is None else len(info.labels)
    labels = info.labels or ()
    if not labels and len(folders) == count:
        progress.note("The classes have no names, so the folders count in sorted order, as in ImageFolder.")
        return {name: index for index, name in enumerate(folders)}
    exact, loose = defaultdict(list), defaultdict(list)
    for index, label in enumerate(labels):
        exact[label].append(index)
        loose[_loosely(label)].append(index)
    indices = {}
    for name in folders:
        alike = exact.get(name) or loose[_loosely(name)]
        if len(alike) > 1:
            raise InputError(
                f"The folder {root / name} could be any of the classes {alike}.",
                "Name it by its class's index.",
            )
        if alike:
            indices[name] = alike[0]
        elif re.fullmatch("[0-9]{1,9}", name) and int(name) < count:
            indices[name] = int(name)
    if len(indices) == len(folders):
        return indices
    unknown = next(name for name in folders if name not in indices)
    raise InputError(
        f"The folder {root / unknown} is none of the model's {count} classes.",
        f"{did_you_mean(unknown, labels)}Name each folder as its class is named in LABELS, or by its index.",
    )


def _loosely(name: str) -> str:
    return re.sub(r"[\s_/-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def _answers(folder: ModelFolder, files: list[Path]) -> list[int]:
    # The export's place in the cache stands for the preprocessing code too.
    key = cache.key_of(
        str(folder.path),
        folder.info.to_json(),
        [cache.file_sha256(file) for file in (folder.model_file, *files)],
    )
    answers: list[int] | None = cache.recall("accuracy", key)
    if answers is None:
        with progress.step(f"Classifying {len(files)} pictures"):
            answers = worker.call(f"{__name__}:classify", folder.path, files)
        cache.remember("accuracy", key, answers)
    return list(answers or ())


def classify(path: Path, files: list[Path]) -> list[int]:
    """Each picture's best class, by the image's own preprocessing and loading. Runs in a worker."""
    from torchcrate.preprocessing.pipeline import Prepared
    from torchcrate.serving.predictor import Predictor
    from torchcrate.serving.tasks.base import Options

    folder = ModelFolder.open(path)
    info, predictor = folder.info, Predictor(folder.info)

    def prepared(file: Path) -> Prepared:
        try:
            return predictor.preprocess(file.read_bytes())
        except PictureError as error:
            raise InputError(f"VALIDATE: {file}: {error}", "Replace or remove that file.") from error

    model = runtimes.load(folder, "auto")
    best = []
    for start in range(0, len(files), info.batch_size):
        batch = [prepared(file) for file in files[start : start + info.batch_size]]
        best += [answer["predictions"][0]["index"] for answer in predictor.predict(model, batch, Options(1))]
    return best


def _tally(name: str, index: int, answers: Counter[int], info: ModelInfo) -> dict[str, Any]:
    mistake = next((other for other, _ in answers.most_common() if other != index), None)
    return {
        "label": name,
        "index": index,
        "accuracy": answers[index] / answers.total(),
        "correct": answers[index],
        "total": answers.total(),
        "mistaken_for": None if mistake is None else info.labels[mistake] if info.labels else str(mistake),
    }


def _percent(share: float) -> str:
    return f"{100 * share:.1f}%"


def _table(classes: list[dict[str, Any]]) -> str:
    """Worst first."""
    shown = sorted(classes, key=lambda each: each["accuracy"])[:_CLASSES_SHOWN]
    width = max(len(each["label"]) for each in shown)
    lines = [
        f"  {each['label']:{width}}  {_percent(each['accuracy']):>6}  {each['correct']} of {each['total']}"
        + (f", most often mistaken for {each['mistaken_for']}" if each["mistaken_for"] else "")
        for each in shown
    ]
    if len(classes) > len(shown):
        lines.append(f"  and {len(classes) - len(shown)} classes that did no worse")
    return "\n".join(lines)
