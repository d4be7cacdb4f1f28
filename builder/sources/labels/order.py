"""Which of a label file's names stands for which of the model's outputs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchcrate.builder.errors import InputError
from torchcrate.builder.sources.labels import imagenet, read_label_file
from torchcrate.builder.sources.labels.names import Labels, are_shuffled_numbers, index_of, loosely

_BY_OUTPUT = 'Give the names in the order of the outputs, as JSON: {"id2label": {"0": "first name", ...}}.'
_FROM_ZERO = "Give one name for each of the model's outputs, in their order, with ids that count from 0."


@dataclass(frozen=True)
class Classes:
    """What is known of the model's classes."""

    count: int | None
    # A detector or segmenter, whose data sets often keep the id 0 for the background.
    may_have_background: bool = False
    # True where output 0 is known to be the background.
    has_background: bool = False
    # The classes that the checkpoint lists, in the order of the outputs.
    trained: tuple[str, ...] | None = None


def names_for(path: Path, classes: Classes, notes: list[str]) -> tuple[str, ...]:
    """The file's names in the order of the outputs. Adds to `notes` how they were matched."""
    labels = read_label_file(path)
    try:
        if classes.trained and (names := _by_folder(labels, classes.trained)):
            notes.append("LABELS is matched to the checkpoint's classes by folder.")
            return names
        names = _by_synset(labels) if labels.folders else _by_id(labels, classes, notes)
        if classes.trained and len(classes.trained) == len(names):
            _check_order(labels, names, classes.trained)
    except InputError as error:
        raise InputError(f"LABELS={path}: {error.problem}", error.remedy) from None
    return names


def _by_folder(labels: Labels, trained: Sequence[str]) -> tuple[str, ...] | None:
    if labels.folders:
        names = dict(zip(labels.folders, _worded(labels), strict=True))
        if all(folder in names for folder in trained):
            return tuple(names[folder] for folder in trained)
    # Ids that count from 0 could be the outputs' indices just as well.
    numbers = [index_of(folder) for folder in trained]
    by_id = labels.by_id()
    if set(numbers) == set(by_id) != set(range(len(by_id))) and not labels.is_by_output:
        return tuple(by_id[number] for number in numbers if number is not None)
    return None


def _worded(labels: Labels) -> tuple[str, ...]:
    """A bare list of ImageNet's synsets gets their names."""
    known = imagenet.synsets()
    if all(name in known for name in labels.names):
        return tuple(known[name].partition(",")[0] for name in labels.names)
    return labels.names


def _by_synset(labels: Labels) -> tuple[str, ...]:
    folders = list(labels.folders or ())
    if folders != sorted(folders):
        raise InputError(
            "its folders or synsets are not in sorted order. ImageFolder counts them in sorted order and "
            "other trainers in the file's, and the checkpoint does not say which was used.",
            "Sort the lines if training sorted the folders. Otherwise write only the names, one a line.",
        )
    return _worded(labels)


def _by_id(labels: Labels, classes: Classes, notes: list[str]) -> tuple[str, ...]:
    by_id = labels.by_id()
    ids, names, count = list(by_id), tuple(by_id.values()), len(by_id)
    if ids[-1] == count - 1:
        return names
    has_gaps = ids[-1] - ids[0] >= count
    found = f"its {count} ids run from {ids[0]} to {ids[-1]}{' with gaps' if has_gaps else ''}"
    if classes.count is None:
        raise InputError(f"{found}, and the model does not say how many classes it has.", _FROM_ZERO)
    if classes.may_have_background and classes.count == ids[-1] + 1:
        notes.append("Each id in LABELS is taken as the output's index, and 0 as the background.")
        return tuple(by_id.get(index, "N/A" if index else "background") for index in range(classes.count))
    is_dense = ids[0] == 1 and not has_gaps
    # COCO's 80 classes have ids up to 90, and trainers count them in that order.
    is_sparse = classes.may_have_background and ids[0] <= 1 and list(labels.ids or ()) == ids
    if classes.count != count or classes.has_background or not (is_dense or is_sparse):
        missing = next(index for index in range(count) if index not in by_id)
        background = ", of which 0 is the background" if classes.has_background else ""
        raise InputError(
            f"{found}, so no class has the index {missing}; "
            f"the model has {classes.count} classes{background}.",
            _FROM_ZERO,
        )
    # Folders called 1 to 102 sort as 1, 10, 100. Where the names are in sorted order, they were the folders.
    could_be_folders = not classes.may_have_background and count >= 10 and list(names) != sorted(names)
    if could_be_folders and not classes.trained:
        raise InputError(
            f"{found}. Training may have counted them in that order, or sorted folders with these numbers as "
            "text (1, 10, 11, 2), and the checkpoint does not say which.",
            f"{_FROM_ZERO} Or save the data set's class_to_idx in the checkpoint.",
        )
    notes.append(f"In LABELS, {found}; they are assumed to be the model's {count} outputs in that order.")
    return names


def _check_order(labels: Labels, names: Sequence[str], trained: Sequence[str]) -> None:
    """LABELS may rename the checkpoint's classes, but not move them."""
    places = defaultdict(list)
    for index, name in enumerate(trained):
        places[loosely(name)].append(index)
    given = {(loosely(name), index) for index, name in enumerate(names)}
    moved = {name for name, at in places.items() if not any((name, index) in given for index in at)}
    for index, name in enumerate(names):
        if loosely(name) in moved:
            raise InputError(
                f"it has {name!r} as class {index}, and the checkpoint has it as class "
                f"{places[loosely(name)][0]}.",
                f"Leave LABELS out, or follow the checkpoint's order: {', '.join(trained[:5])}...",
            )
    if are_shuffled_numbers(trained) and not labels.is_by_output and list(names) != list(trained):
        raise InputError(
            f"the checkpoint's classes are numbered folders in the order {', '.join(trained[:4])}..., "
            "and the file does not say whether it follows the folders' numbers or the model's outputs.",
            f"For names by folder, write CSV with the header folder,name. Or: {_BY_OUTPUT}",
        )
