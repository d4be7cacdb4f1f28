"""Finds and reads the mask files of a segmentation set."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchcrate.builder.errors import InputError
from torchcrate.builder.export.accuracy import files

_MASK_FOLDERS = ("masks", "labels", "annotations")
_ENDING = "_mask"
_LAYOUT = "Put the mask of images/a.jpg in masks/a.png, or that of a.jpg beside it as a_mask.png."


def pairs(root: Path) -> dict[Path, Path]:
    """Each picture's mask."""
    folder = files.the_one([root / name for name in _MASK_FOLDERS if (root / name).is_dir()], "the masks")
    pictures = root / "images" if folder else root
    found, used = {}, set()
    for picture in filter(files.is_picture, files.under(pictures)):
        if not folder and picture.stem.endswith(_ENDING):
            continue
        stem = (folder or root) / picture.relative_to(pictures).with_suffix("")
        places = (Path(f"{stem}{ending}.png") for ending in (["", _ENDING] if folder else [_ENDING]))
        if (mask := next(filter(Path.is_file, places), None)) is None:
            raise InputError(f"VALIDATE: {picture} has no mask.", _LAYOUT)
        if mask in used:
            raise InputError(f"VALIDATE: two pictures have the mask {mask}.", "Give them different names.")
        found[picture] = mask
        used.add(mask)
    if not found:
        raise InputError(f"VALIDATE={root} has no pictures with masks.", _LAYOUT)
    return found


def value_names(root: Path) -> tuple[Path, dict[int, str]] | None:
    """The names of the masks' values, from Roboflow's `_classes.csv` or a `classes.txt`."""
    if (file := root / "_classes.csv").is_file():
        rows = files.table_of(file)
        rows = rows if rows and rows[0][0].isdecimal() else rows[1:]
        if not all(len(row) == 2 and row[0].isdecimal() for row in rows):
            raise InputError(f"VALIDATE: {file} cannot be read.", "Write a value and a name on each line.")
        return file, {int(value): name for value, name in rows}
    if (file := root / "classes.txt").is_file():
        return file, dict(enumerate(map(str.strip, files.text_of(file).rstrip().splitlines())))
    return None


def values_of(file: Path) -> NDArray[Any]:
    """A palette mask's indices, or a grey one's values."""
    try:
        with Image.open(file, formats=["PNG"]) as mask:
            values = np.asarray(mask)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"VALIDATE: the mask {file} is not a readable PNG.", "Replace it.") from error
    if values.ndim == 2:
        return values
    if values.shape[2] != 3 or (values != values[..., :1]).any():
        raise InputError(
            f"VALIDATE: the mask {file} has colours or transparency, which do not say what the class is.",
            "Save the masks as grey or palette PNGs whose values are the classes.",
        )
    return values[..., 0]
