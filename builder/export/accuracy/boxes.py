"""A picture's labelled boxes, whichever kind of file they came from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Box(NamedTuple):
    category: int  # the model's class
    left: float
    top: float
    width: float
    height: float
    is_crowd: bool = False


@dataclass(frozen=True)
class Labelled:
    picture: Path
    source: Path  # the file that holds its labels
    size: tuple[int, int] | None  # height and width; None if the boxes are in shares of the picture
    boxes: list[Box] = field(default_factory=list)
