"""Where `predict --draw` writes."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, PngImagePlugin

from torchcrate.builder import ownership
from torchcrate.builder.errors import InputError
from torchcrate.serving.folder import ModelFolder

# A drawing carries the hash of its pixels under this key, which tells it from a picture of the user's.
_MARK = "torchcrate"
_OPTION = "file or folder to --draw"


def targets(draw: Path, pictures: Sequence[Path], folder: ModelFolder) -> dict[Path, Path]:
    """Each picture's drawing. Raises if one would replace an input, or a file that `draw` does not name."""
    is_folder = draw.is_dir() or not draw.suffix
    if not is_folder and (draw.suffix.lower() != ".png" or len(set(pictures)) > 1):
        raise InputError(
            f"--draw {draw} cannot be written.", "Give a .png file for one picture, or a folder."
        )
    found = _in_folder(draw, pictures) if is_folder else {pictures[0]: draw}
    inputs = {str(file): file for file in (*pictures, folder.model_file, *folder.companions)}
    ownership.refuse_inputs(found.values(), inputs, _OPTION)
    for target in found.values():
        if is_folder and os.path.lexists(target) and not _is_drawing(target):
            raise ownership.not_ours(target, _OPTION)
    return found


def save(drawing: Image.Image, target: Path) -> None:
    notes = PngImagePlugin.PngInfo()
    for key, value in drawing.info.items():  # such as the range of a depth map's values
        if isinstance(key, str) and isinstance(value, str):
            notes.add_text(key, value)
    notes.add_text(_MARK, _hash(drawing))
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
    try:
        drawing.save(partial, "PNG", pnginfo=notes)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _in_folder(folder: Path, pictures: Sequence[Path]) -> dict[Path, Path]:
    owners: dict[str, Path] = {}
    repeats: Counter[str] = Counter()
    for picture in dict.fromkeys(pictures):
        name = stem = picture.stem
        while name in owners:
            repeats[stem] += 1
            name = f"{stem}-{repeats[stem] + 1}"
        owners[name] = picture
    return {picture: folder / f"{name}.png" for name, picture in owners.items()}


def _hash(picture: Image.Image) -> str:
    return hashlib.sha256(picture.tobytes()).hexdigest()


def _is_drawing(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return _MARK in picture.info and picture.info[_MARK] == _hash(picture)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False
