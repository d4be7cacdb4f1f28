"""A class for each of the picture's pixels, and each class's area."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchcrate.preprocessing.recipe import Fit, Placement
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.tasks import agreement, masks
from torchcrate.serving.tasks.base import (
    Answer,
    Change,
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
from torchcrate.serving.tasks.resampling import Axis
from torchcrate.serving.tasks.schema import CLASS, INTEGER, NUMBER, PNG, TEXT, array, record

_PALETTE_SIZE = 256
_PALETTE = b"".join(map(colour, range(_PALETTE_SIZE)))
_ROWS_AT_ONCE = 256
_SCORES_AT_ONCE = 1 << 18
_OFF_EDGE_SHARE = 0.005  # of the pixels may have another class away from any edge
_AREA_TOLERANCE = 0.03  # of the picture, for each class
_SPECK_SHARE = 1e-4  # of the picture: rounding can make or remove a class as small as this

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
    metric = "mIoU"
    change_measure = "the share of the pixels that have another class"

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
        size = masks.working_bytes(placement, info.recipe.size)
        return max(size, 32 * _SCORES_AT_ONCE) if _is_coarse(scores_of(row, info).shape, info) else size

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
        mask = (_interpolated if _is_coarse(scores.shape, info) else _nearest)(
            scores, info, placement, options
        )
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

    def compare_answers(self, actual: Answer, expected: Answer, info: ModelInfo) -> str | None:
        if found := agreement.other_size(actual, expected):
            return found
        got, want = (np.asarray(masks.decoded(each["mask"]), np.uint16) for each in (actual, expected))
        # A library may interpolate where `_nearest` does not, which moves an edge by a pixel of the input.
        radius = _input_pixel(got.shape, info)
        count, slack = int(max(got.max(), want.max())) + 1, agreement.slack(info)
        areas = [np.bincount(mask.ravel(), minlength=count) / mask.size for mask in (got, want)]
        worst = int(np.abs(areas[0] - areas[1]).argmax())
        if (
            abs(areas[0][worst] - areas[1][worst]) > _AREA_TOLERANCE * math.sqrt(slack)
            or masks.share_off_edges(got, want, radius) > _OFF_EDGE_SHARE * slack
        ):
            return (
                f"the masks differ in {np.mean(got != want):.1%} of the pixels, and class {worst} covers "
                f"{areas[0][worst]:.1%} where {areas[1][worst]:.1%} is expected"
            )
        return agreement.other_names(actual["classes"], expected["classes"], info)

    def change(self, new: Answer, old: Answer, info: ModelInfo) -> Change:
        """A small object, such as a defect, can vanish within the tolerances for the whole picture."""
        if new["size"] != old["size"]:
            return Change(math.inf)
        got, want = (np.asarray(masks.decoded(each["mask"]), np.uint16) for each in (new, old))
        amount = float(np.mean(moved := got != want))
        for answer, indices, verb in ((old, want[moved], "loses"), (new, got[moved], "gains")):
            for item in answer["classes"]:
                count = np.count_nonzero(indices == item["index"])
                if item["share"] > _SPECK_SHARE and count > item["pixels"] / 2:
                    return Change(
                        amount, f"{item['label']!r} {verb} {count:,} of its {item['pixels']:,} pixels"
                    )
        off_edges = masks.share_off_edges(got, want, _input_pixel(got.shape, info))
        if off_edges > _SPECK_SHARE * agreement.slack(info):
            return Change(amount, f"{np.count_nonzero(moved):,} pixels have another class")
        return Change(amount)


def _input_pixel(shape: tuple[int, ...], info: ModelInfo) -> int:
    """How many of the picture's pixels one of the input's spans."""
    return math.ceil(max(shape) / min(info.recipe.size))


def _is_coarse(shape: tuple[int, ...], info: ModelInfo) -> bool:
    return math.prod(shape[-2:]) < math.prod(info.recipe.size)


def _mask_type(scores: NDArray[Any]) -> type:
    return np.uint8 if len(scores) <= _PALETTE_SIZE else np.uint16


def _nearest(scores: NDArray[Any], info: ModelInfo, placement: Placement, options: Options) -> NDArray[Any]:
    winners: NDArray[Any] = np.empty(scores.shape[1:], _mask_type(scores))
    # In strips, because argmax copies its input.
    step = max(1, _SCORES_AT_ONCE // scores[:, 0].size)
    for top in range(0, len(winners), step):
        options.check()
        winners[top : top + step] = _winners(scores[:, top : top + step], info.probabilities)
    height, width = placement.picture_size
    return masks.in_picture(winners, placement, info.recipe.size, (0, 0, width, height))


def _interpolated(
    scores: NDArray[Any], info: ModelInfo, placement: Placement, options: Options
) -> NDArray[Any]:
    """The winners among bilinearly enlarged scores, as such models are trained and evaluated."""
    size = placement.picture_size
    rows, columns = (Axis.of(i, placement, info.recipe.size, scores.shape[1 + i], size[i]) for i in (0, 1))
    down, across = rows.linear(), columns.linear()
    mask: NDArray[Any] = np.zeros(size, _mask_type(scores))
    seen = mask[rows.seen, columns.seen]
    step = max(1, _SCORES_AT_ONCE // (len(scores) * max(size[1], scores.shape[2])))
    for top in range(0, len(seen), step):
        options.check()
        strip = down.part(top, step).along(-2, scores)
        left, right = _winners(strip, info.probabilities).take(across.cells, axis=1).transpose(1, 0, 2)
        # A class that wins on both sides of a pixel wins between them, so only the edges need the work.
        y, x = np.nonzero(left != right)
        between = (strip[:, y, across.cells[:, x]] * across.weights[:, x]).sum(axis=1)
        left[y, x] = _winners(between, info.probabilities)
        seen[top : top + step] = left
    return mask


def _winners(scores: NDArray[Any], are_probabilities: bool) -> NDArray[Any]:
    if len(scores) > 1:
        return np.asarray(scores.argmax(axis=0))
    return np.asarray(scores[0] > (0.5 if are_probabilities else 0))
