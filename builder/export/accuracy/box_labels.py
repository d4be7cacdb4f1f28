"""Chooses between COCO JSON and YOLO labels."""

from pathlib import Path

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError
from torchcrate.builder.export.accuracy import coco, yolo
from torchcrate.builder.export.accuracy.boxes import Labelled
from torchcrate.builder.export.accuracy.names import Names


def read(root: Path, names: Names) -> list[Labelled] | None:
    """None if `root` has neither kind."""
    if source := yolo.find(root):
        found = yolo.read(source, names)
    elif source := coco.find(root):
        found = coco.read(source, names)
    else:
        return None
    if not (count := sum(not box.is_crowd for each in found for box in each.boxes)):
        raise InputError(
            f"VALIDATE: no labelled box was found for the {len(found)} pictures of {source}.",
            "Give a labelled set. The YOLO labels of images/a.jpg belong in labels/a.txt.",
        )
    progress.note(
        "VALIDATE: %s has %d boxes, and %d pictures such as %s, of which %d have no box.",
        source,
        count,
        len(found),
        found[0].picture,
        sum(not each.boxes for each in found),
    )
    return found
