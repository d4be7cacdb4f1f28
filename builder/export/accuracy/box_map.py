"""COCO's mean average precision of boxes, over overlaps from 0.5 to 0.95."""

import io
from array import array
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchcrate.builder.errors import InputError
from torchcrate.builder.export.accuracy import box_labels, files
from torchcrate.builder.export.accuracy.base import Metric, Result
from torchcrate.builder.export.accuracy.names import Names
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.tasks.base import Answer, Options

_MIN_SCORE = 0.001  # the usual one: the faint detections make the end of the precision curve


class BoxMap(Metric):
    library = "pycocotools"

    def __init__(self, root: Path, info: ModelInfo) -> None:
        super().__init__(root, info)
        if (labelled := box_labels.read(root, Names(info.labels))) is None:
            raise InputError(
                f"VALIDATE={root} has no labels for a detector.",
                "Give a COCO JSON file, a YOLO data.yaml, or the folder that holds one.",
            )
        self._labelled = labelled
        self.pictures = [each.picture for each in labelled]
        # For each class, six numbers per box: the picture, the box, and the crowd flag or the score.
        self._wanted: dict[int, array[float]] = defaultdict(_numbers)
        self._found: dict[int, array[float]] = defaultdict(_numbers)

    def options(self) -> Options:
        return Options(min_score=_MIN_SCORE)

    def truth(self) -> object:
        return [(each.size, each.boxes) for each in self._labelled]

    def add(self, at: int, answer: Answer) -> None:
        each, count = self._labelled[at], len(self.info.labels or ())
        files.require_same_frame(each.picture, tuple(answer["size"]), each.size, each.source)
        down, across = (1, 1) if each.size else answer["size"]
        for index, left, top, width, height, is_crowd in each.boxes:
            self._wanted[index].extend(
                (at, left * across, top * down, width * across, height * down, is_crowd)
            )
        for item in answer["detections"]:
            if not 0 <= item["index"] < count:
                raise InputError(
                    f"VALIDATE: the model finds the class {item['index']} in {each.picture}, and only "
                    f"{count} classes have names, so the names cannot be the right ones.",
                    "Give LABELS one name for each class, unused ones too: with COCO's own ids, that is 91.",
                )
            left, top, right, bottom = item["box"]
            self._found[item["index"]].extend((at, left, top, right - left, bottom - top, item["score"]))

    def result(self) -> Result:
        rows, at_half = {}, []
        for index, numbers in self._wanted.items():
            wanted, found = (np.reshape(each, (-1, 6)) for each in (numbers, self._found[index]))
            if total := int((wanted[:, 5] == 0).sum()):
                precision = _precision(wanted, found)
                rows[index] = precision.mean(), total
                at_half.append(precision[0].mean())
        return {**self.mean_of(rows), "map50": float(np.mean(at_half))}

    def remark(self, row: Result) -> str:
        return f"{row['total']} boxes"


def _numbers() -> "array[float]":
    return array("d")


def _precision(wanted: NDArray[Any], found: NDArray[Any]) -> NDArray[Any]:
    """By overlap and recall. For one class at a time, because pycocotools holds a dict for each box."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    images = [{"id": int(at)} for at in np.union1d(wanted[:, 0], found[:, 0])]

    def as_coco(rows: NDArray[Any], last: str) -> Any:
        boxes = [
            {"id": number, "image_id": int(at), "category_id": 1, "bbox": box, "area": box[2] * box[3]}
            | {"iscrowd": 0, last: value}
            for number, (at, *box, value) in enumerate(rows.tolist(), 1)
        ]
        coco = COCO()
        coco.dataset = {"images": images, "categories": [{"id": 1}], "annotations": boxes}
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        scoring = COCOeval(as_coco(wanted, "iscrowd"), as_coco(found, "score"), "bbox")
        scoring.params.areaRng, scoring.params.maxDets = scoring.params.areaRng[:1], [100]  # all sizes
        scoring.evaluate()
        scoring.accumulate()
    return np.asarray(scoring.eval["precision"])
