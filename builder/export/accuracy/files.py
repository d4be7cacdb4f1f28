"""Finds and reads a validation set's files."""

import csv
import io
import re
from pathlib import Path

from PIL import ExifTags, Image

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError
from torchcrate.preprocessing import formats

JPEG = b"\xff\xd8"
# HEIC is listed so that it is refused by name rather than passed over.
_PICTURES = re.compile(r"\.(jpe?g|jfif|png|webp|avif|tiff?|bmp|gif|p[bgpn]m|hei[cf])", re.I)
_QUARTER_TURNS = (5, 6, 7, 8)


def is_picture(file: Path) -> bool:
    return bool(_PICTURES.fullmatch(file.suffix))


def under(folder: Path) -> list[Path]:
    """Every file at any depth, without the hidden ones."""
    return [
        file
        for file in sorted(folder.rglob("*"))
        if not file.is_dir()
        and not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    ]


def by_class_folder(root: Path) -> dict[str, list[Path]]:
    pictures = {}
    others = [file for file in root.glob("[!.]*") if not file.is_dir()]
    for folder in sorted(root.glob("[!.]*")):
        if not folder.is_dir() or folder.name == "__MACOSX":
            continue
        files = under(folder)
        others += [file for file in files if not is_picture(file)]
        if found := list(filter(is_picture, files)):
            pictures[folder.name] = found
        else:
            progress.warn("%s holds no pictures, so that class is not measured.", folder)
    if not pictures:
        raise InputError(
            f"VALIDATE={root} holds no pictures in subfolders.", "Put them in one subfolder for each class."
        )
    if others:
        progress.note(
            "VALIDATE: passed over %d file(s) that are no class's pictures, such as %s.",
            len(others),
            others[0],
        )
    return pictures


def text_of(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"VALIDATE: {file} is not UTF-8 text.", "Save it as UTF-8.") from error


def table_of(file: Path) -> list[list[str]]:
    try:
        rows = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text_of(file)))]
    except csv.Error as error:
        raise InputError(f"VALIDATE: {file} is not a CSV file: {error}.", "Write it again.") from error
    return [row for row in rows if any(row)]


def the_one(found: list[Path], what: str) -> Path | None:
    if len(found) > 1:
        raise InputError(
            f"VALIDATE: {what} could be in {' or '.join(map(str, found[:4]))}.",
            "Set VALIDATE to the one that you mean, or move the others away.",
        )
    return found[0] if found else None


def require_same_frame(
    picture: Path, upright: tuple[int, ...], labelled: tuple[int, ...] | None, labels: Path
) -> None:
    """Refuses labels that may not be in the upright picture's pixels. Sizes are (height, width)."""
    turn = _orientation(picture)
    # Tools differ in whether they obey EXIF. Only swapped sides show that this one did.
    shows_turn = turn in _QUARTER_TURNS and labelled == upright and upright[0] != upright[1]
    if 2 <= turn <= 8 and not shows_turn:
        raise InputError(
            f"VALIDATE: {picture} is turned by its EXIF orientation ({turn}), and {labels} does not show "
            "that it was labelled upright.",
            "Save the picture as it was labelled, without an EXIF orientation.",
        )
    if labelled not in (None, upright):
        raise InputError(
            f"VALIDATE: {picture} is {upright[1]}x{upright[0]} pixels, and {labels} is for "
            f"{labelled[1]}x{labelled[0]}.",
            "Use the pictures at the size at which they were labelled.",
        )


def _orientation(file: Path) -> int:
    with file.open("rb") as opened:
        if formats.heic_decoder(opened.read(1024)):
            raise InputError(
                f"VALIDATE: {file} is HEIC, and tools differ in how they turn that before it is labelled.",
                "Save the picture as a JPEG, as it was labelled.",
            )
    try:
        with Image.open(file) as picture:
            return int(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception as error:  # decoders raise a dozen types of error on damaged files
        raise InputError(
            f"VALIDATE: the metadata of {file} is damaged, so its orientation is not known.",
            "Save the picture again, or remove it.",
        ) from error
