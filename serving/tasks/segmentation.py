"""A class for each of the picture's pixels, and each class's area."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchcrate.preprocessing.recipe import Fit, Placement
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.tasks import masks
from torchcrate.serving.tasks.base import (
    Answer,
    Clues,
    Options,
    Outputs,
    Task,
    scores_in,
    scores_name,
    scores_of,
)
from torchcrate.serving.tasks.classes import colour, named
from torchcrate.serving.tasks.drawing import Canvas
from torchcrate.serving.tasks.schema import CLASS, INTEGER, NUMBER, PNG, TEXT, array, record

_PALETTE_SIZE = 256
_PALETTE = b"".join(map(colour, range(_PALETTE_SIZE)))
_ROWS_AT_ONCE = 256
_SCORES_AT_ONCE = 1 << 18

# ADE20K's, the most among the usual segmenters.
_UNKNOWN_CLASSES = 150


class Segmentation(Task):
    expects = "scores of shape [batch, classes, height, width]"
    schema = record(
        size=array(INTEGER),
        classes=array(record(**CLASS, pixels=INTEGER, share=NUMBER, color=TEXT)),
        mask=PNG,
    )
    output_name = "out"
    default_fit: Fit | None = "stretch"
    has_classes = has_background = has_scores = drawable = True

    def accepts(self, outputs: Outputs) -> bool:
        scores = scores_in(outputs)
        return scores is not None and scores.ndim == 4 and scores[0, 0].size > 1

    def is_likely(self, outputs: Outputs, clues: Clues) -> bool:
        _, classes, *size = outputs[scores_name(list(outputs))].shape
        return "out" in outputs or (tuple(size) == clues.input_size and classes not in (1, 3))

    def class_count(self, outputs: Outputs) -> int:
        # A mask with one channel tells an object from its background.
        return max(int(outputs[scores_name(list(outputs))].shape[1]), 2)

    def answer_bytes(self, row: Row, info: ModelInfo, placement: Placement) -> int:
        return masks.working_bytes(placement, info.recipe.size)

    def assumed_planes(self, classes: int | None) -> int:
        return classes or _UNKNOWN_CLASSES

    def draw(self, canvas: Canvas, answer: Answer) -> None:
        mask = np.asarray(masks.decoded(answer["mask"]))
        for item in answer["classes"]:
            if item["index"]:
                canvas.tint(mask == item["index"], (0, 0), item["index"])
        canvas.legend(answer["classes"], "share")

    def answer(self, row: Row, info: ModelInfo, placement: Placement, options: Options) -> Answer:
        scores = scores_of(row, info)
        height, width = placement.picture_size
        count = max(len(scores), 2)
        winners = np.empty(scores.shape[1:], np.uint8 if count <= _PALETTE_SIZE else np.uint16)
        # In strips, because argmax copies its input.
        step = max(1, _SCORES_AT_ONCE // scores[:, 0].size)
        for top in range(0, len(winners), step):
            options.check()
            winners[top : top + step] = _winners(scores[:, top : top + step], info.probabilities)
        mask = masks.in_picture(winners, placement, info.recipe.size, (0, 0, width, height))
        # bincount widens its input to 8 bytes a pixel, which is much for a large photograph.
        strips = (mask[top : top + _ROWS_AT_ONCE].ravel() for top in range(0, height, _ROWS_AT_ONCE))
        areas = np.sum([np.bincount(strip, minlength=count) for strip in strips], axis=0).tolist()
        options.check()
        picture = Image.fromarray(mask)
        if count <= _PALETTE_SIZE:
            picture.putpalette(_PALETTE)
        classes = [
            {
                **named(index, info.labels),
                "pixels": area,
                "share": round(area / mask.size, 6),
                "color": f"#{colour(index).hex()}",
            }
            for index, area in sorted(enumerate(areas), key=lambda item: -item[1])
            if area
        ]
        return {"size": [height, width], "classes": classes, "mask": masks.encoded(picture)}


def _winners(scores: NDArray[Any], are_probabilities: bool) -> NDArray[Any]:
    if len(scores) > 1:
        return np.asarray(scores.argmax(axis=0))
    return np.asarray(scores[0] > (0.5 if are_probabilities else 0))
