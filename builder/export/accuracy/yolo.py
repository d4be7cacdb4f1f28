"""Reads boxes from YOLO labels: a text file for each picture, and a data.yaml with the class names."""

from pathlib import Path
from typing import Any

import yaml

from torchcrate.builder.errors import InputError
from torchcrate.builder.export.accuracy import files
from torchcrate.builder.export.accuracy.boxes import Box, Labelled
from torchcrate.builder.export.accuracy.names import Names
from torchcrate.builder.nesting import written_size
from torchcrate.builder.text import MAX_TEXT_BYTES

_SUFFIXES = (".yaml", ".yml")
_LEVELS_UP = 2  # from images/val to the data set's folder
_MARGIN = 0.01  # by which Ultralytics lets a coordinate leave the picture


def find(root: Path) -> Path | None:
    """A data.yaml, or else a folder of pictures that have YOLO labels."""
    if root.is_file():
        return root if root.suffix.lower() in _SUFFIXES else None
    if data_file := _data_file(root):
        return data_file
    for folder in (root / "images" / "val", root / "images", root):
        if folder.is_dir() and any(_label_file(file).is_file() for file in _pictures_in(folder)):
            return folder
    return None


def read(source: Path, names: Names) -> list[Labelled]:
    if source.is_file():
        names_file, data = source, _parsed(source)
        pictures = _validation_pictures(source, data)
    else:
        (names_file, data), pictures = _names_above(source), _pictures_in(source)
    classes = data.get("names")
    if isinstance(classes, list):
        classes = {str(number): name for number, name in enumerate(classes)}
    if not (isinstance(classes, dict) and all(isinstance(name, str) for name in classes.values())):
        raise InputError(f"VALIDATE: {names_file} has no class names.", "List them under `names`.")
    found = []
    for picture in pictures:
        file, boxes = _label_file(picture), []
        lines = files.text_of(file).splitlines() if file.is_file() else []
        for line in dict.fromkeys(filter(None, map(str.strip, lines))):
            number, box = _box(line, file, has_keypoints="kpt_shape" in data)
            if str(number) not in classes:
                raise InputError(
                    f"VALIDATE: {file} has the class {number}, which {names_file} does not name.",
                    "Use the same numbers in both. YOLO's count from 0 without gaps, unlike COCO's own ids.",
                )
            boxes.append(Box(names.index_of(classes[str(number)], names_file), *box))
        found.append(Labelled(picture, file, None, boxes))
    return found


def _parsed(file: Path) -> dict[str, Any]:
    endless = InputError(
        f"VALIDATE: {file} is too large or too deep once its aliases are written out.", "Give plainer values."
    )
    try:
        data = yaml.load(files.text_of(file), yaml.BaseLoader)  # all as text: a class may be called "no"
    except yaml.YAMLError as error:
        raise InputError(f"VALIDATE: {file} is not valid YAML: {error}", "Correct it.") from error
    except RecursionError:
        raise endless from None
    if written_size(data) > MAX_TEXT_BYTES:
        raise endless
    return data if isinstance(data, dict) else {}


def _data_file(folder: Path) -> Path | None:
    found = [file for suffix in _SUFFIXES for file in sorted(folder.glob(f"[!.]*{suffix}"))]
    return files.the_one([file for file in found if "names" in _parsed(file)], "the class names")


def _names_above(pictures: Path) -> tuple[Path, dict[str, Any]]:
    for folder in (pictures, *pictures.absolute().parents[:_LEVELS_UP]):
        if file := _data_file(folder):
            return file, _parsed(file)
        if (file := folder / "classes.txt").is_file():
            return file, {"names": files.text_of(file).splitlines()}
    raise InputError(
        f"VALIDATE: the YOLO labels of {pictures} have only class numbers, which may not be the model's.",
        "Put the data set's data.yaml, or a classes.txt with one name per line, in the folder above.",
    )


def _validation_pictures(file: Path, data: dict[str, Any]) -> list[Path]:
    entries = data.get("val") or data.get("validation")
    if not entries:
        raise InputError(f"VALIDATE: {file} has no `val`.", "Give the validation pictures' folder there.")
    # `path` often names a folder on the machine that trained the model.
    bases = (file.parent / str(data.get("path", "")), file.parent)
    pictures = []
    for entry in map(str, entries if isinstance(entries, list) else [entries]):
        # Roboflow writes "../valid/images" for a folder beside the file.
        places = [base / name for base in bases for name in (entry, entry.removeprefix("../"))]
        if (place := next(filter(Path.exists, places), None)) is None:
            raise InputError(
                f"VALIDATE: {file} has the validation pictures in {places[0]}, which does not exist.",
                "Correct its `path` or `val`. A relative path starts at that file.",
            )
        if place.is_dir():
            pictures += _pictures_in(place)
        else:
            pictures += [
                place.parent / line.strip() for line in files.text_of(place).splitlines() if line.strip()
            ]
    if missing := next((picture for picture in pictures if not picture.is_file()), None):
        raise InputError(f"VALIDATE: {file} lists {missing}, which does not exist.", "Correct the list.")
    return pictures


def _pictures_in(folder: Path) -> list[Path]:
    return list(filter(files.is_picture, files.under(folder)))


def _label_file(picture: Path) -> Path:
    """As in Ultralytics: the last folder called `images` becomes `labels`."""
    before, images, after = picture.absolute().as_posix().rpartition("/images/")
    return Path(f"{before}/labels/{after}" if images else after).with_suffix(".txt")


def _box(line: str, file: Path, has_keypoints: bool) -> tuple[int, tuple[float, float, float, float]]:
    """The class, and the left, top, width and height. A polygon counts as the box around it."""
    try:
        number, *values = map(float, line.split()[: 5 if has_keypoints else None])
    except ValueError:
        number, values = 0.0, []
    in_range = all(-_MARGIN <= value <= 1 + _MARGIN for value in values)
    if not (number.is_integer() and in_range and len(values) >= 4 and len(values) % 2 == 0):
        raise InputError(
            f"VALIDATE: {file} has the line {line[:80]!r}, which is not a YOLO label.",
            "Write the class, then the box's centre x, centre y, width and height as shares from 0 to 1.",
        )
    if len(values) == 4:
        x, y, width, height = values
        return int(number), (x - width / 2, y - height / 2, width, height)
    xs, ys = values[::2], values[1::2]
    return int(number), (min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))
