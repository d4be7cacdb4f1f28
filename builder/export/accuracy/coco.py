"""Reads boxes from a COCO JSON file."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from torchcrate.builder.errors import InputError
from torchcrate.builder.export.accuracy import files
from torchcrate.builder.export.accuracy.boxes import Box, Labelled
from torchcrate.builder.export.accuracy.names import Names

# Annotators stray over a picture's edge, but not often by this much of its side.
_OVERSHOOT, _STRAY_SHARE = 1.1, 0.1


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: PositiveInt
    height: PositiveInt


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False


class _Category(BaseModel):
    id: int
    name: str


class _Coco(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def find(root: Path) -> Path | None:
    if root.is_file():
        return root if root.suffix.lower() == ".json" else None
    found = [
        file
        for folder in ("", "annotations", "val", "valid", "validation")
        for file in sorted((root / folder).glob("[!.]*.json"))
    ]
    for word in ("val", "instances"):
        found = [file for file in found if word in str(file.relative_to(root))] or found
    return files.the_one(found, "the COCO labels")


def read(file: Path, names: Names) -> list[Labelled]:
    data = _parsed(file)
    categories = {each.id: each.name for each in data.categories}
    if len(categories) < len(data.categories) or len({each.id for each in data.images}) < len(data.images):
        raise InputError(f"VALIDATE: {file} gives one id to two images or categories.", "Make them unique.")
    # Only the categories in use: Roboflow adds one that stands for the whole project.
    used = sorted({each.category_id for each in data.annotations})
    if unknown := [each for each in used if each not in categories]:
        raise InputError(
            f"VALIDATE: {file} has boxes with the category_id {unknown[0]}, which its categories lack.",
            "Use the same ids in both. COCO's own run from 1 to 90 with gaps, and YOLO's from 0 to 79.",
        )
    indices = {each: names.index_of(categories[each], file) for each in used}
    folder = _picture_folder(file, data.images)
    found = {
        each.id: Labelled(folder / each.file_name, file, (each.height, each.width)) for each in data.images
    }
    for each in data.annotations:
        if each.image_id not in found:
            raise InputError(
                f"VALIDATE: {file} has a box with the image_id {each.image_id!r}, which its images lack.",
                "Add that picture, or remove its boxes.",
            )
        found[each.image_id].boxes.append(Box(indices[each.category_id], *each.bbox, each.iscrowd))
    _require_pixel_boxes(file, data)
    return list(found.values())


def _parsed(file: Path) -> _Coco:
    try:
        return _Coco.model_validate_json(files.text_of(file))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"VALIDATE: {file} is not COCO JSON with boxes: "
            f"{'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}.",
            "It needs images, categories, and annotations that each have a bbox.",
        ) from error


def _picture_folder(file: Path, images: Sequence[_Image]) -> Path:
    """Beside the file, or where COCO, CVAT and FiftyOne put them."""
    here, split = file.parent, file.stem.rpartition("_")[2]
    places = [here / name for name in ("", "images", "data", split, f"images/{split}")]
    if here.absolute().name == "annotations":
        places += [here.absolute().parent / name for name in ("", "images", split, f"images/{split}")]
    if not images:
        return here
    found = {
        (place / images[0].file_name).resolve(): place
        for place in places
        if (place / images[0].file_name).is_file()
    }
    folder = files.the_one(list(found.values()), f"the pictures of {file}") or here
    if missing := [each.file_name for each in images if not (folder / each.file_name).is_file()]:
        raise InputError(
            f"VALIDATE: {len(missing)} of the {len(images)} pictures of {file} are missing, "
            f"such as {folder / missing[0]}.",
            "Put them beside that file, or in a folder called images there.",
        )
    return folder


def _require_pixel_boxes(file: Path, data: _Coco) -> None:
    images = {each.id: each for each in data.images}
    strays = 0
    for each in data.annotations:
        (left, top, width, height), image = each.bbox, images[each.image_id]
        reach = max((left + width) / image.width, (top + height) / image.height)
        strays += reach > _OVERSHOOT or min(width, height) < 0 or max(each.bbox) <= 1
    if strays > _STRAY_SHARE * len(data.annotations):
        raise InputError(
            f"VALIDATE: {strays} of the {len(data.annotations)} boxes in {file} reach far beyond their "
            "picture, or are smaller than a pixel.",
            "Write each bbox as left, top, width and height, in pixels.",
        )
