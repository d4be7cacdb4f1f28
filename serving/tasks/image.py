"""A picture as the answer: a depth map, a matte, or a restored or enlarged picture."""

import base64
import json
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from torchcrate.preprocessing.errors import LimitError
from torchcrate.preprocessing.recipe import Fit, Placement
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.tasks import agreement, masks
from torchcrate.serving.tasks.base import (
    Answer,
    Change,
    Options,
    Outputs,
    Task,
    scores_in,
    scores_name,
    scores_of,
)
from torchcrate.serving.tasks.drawing import Canvas
from torchcrate.serving.tasks.resampling import Axis
from torchcrate.serving.tasks.schema import INTEGER, NUMBER, PNG, array, record

_WHITE = 65535
_VALUES_AT_ONCE = 1 << 18
_MAX_ENLARGED_PIXELS = 64_000_000
# The pixels, Pillow's copy, and a PNG that hardly compresses, as bytes, as base64 and inside the JSON.
_BYTES_PER_PIXEL = 24
_MEAN_ERROR, _LOCAL_ERROR = 0.005, 0.05  # as shares of the expected values' range
_EDGE_SHARE = 0.01  # of the values may have more than the local error


class ImageToImage(Task):
    expects = "a picture of shape [batch, 1 or 3, height, width] or [batch, height, width]"
    schema = record(
        {"range": array(NUMBER), "clipped": NUMBER, "box": array(INTEGER)},
        size=array(INTEGER),
        native_size=array(INTEGER),
        png=PNG,
    )
    default_fit: Fit | None = "stretch"
    has_scores = drawable = answers_png = True
    change_measure = "the mean change of a pixel, as a share of the range"

    def accepts(self, outputs: Outputs) -> bool:
        values = scores_in(outputs)
        if values is None or min(values.shape[-2:]) < 2:
            return False
        return values.ndim == 3 or (values.ndim == 4 and values.shape[1] in (1, 3))

    def answer_bytes(self, row: Row, info: ModelInfo, placement: Placement) -> int:
        size = _answer_size(scores_of(row, info), info, placement)
        return _BYTES_PER_PIXEL * max(math.prod(size), _VALUES_AT_ONCE)

    def assumed_planes(self, classes: int | None) -> int:
        return 3 * 4 * 4  # in colour, enlarged four times

    def answer(self, row: Row, info: ModelInfo, placement: Placement, options: Options) -> Answer:
        planes = scores_of(row, info)
        planes = planes.reshape(-1, *planes.shape[-2:])
        size = _answer_size(planes, info, placement)
        rows, columns = (
            Axis.of(i, placement, info.recipe.size, planes.shape[1 + i], size[i]) for i in (0, 1)
        )
        make = _in_grey if len(planes) == 1 else _in_colour
        answer = make(planes, rows, columns, size, info, options)
        answer["native_size"] = [axis.last + 1 - axis.first for axis in (rows, columns)]
        if (len(rows.centres), len(columns.centres)) != size:
            answer["box"] = [columns.seen.start, rows.seen.start, columns.seen.stop, rows.seen.stop]
        return answer

    def png(self, answer: Answer) -> bytes:
        return base64.b64decode(answer["png"])

    def draw(self, canvas: Canvas, answer: Answer) -> None:
        canvas.picture = masks.decoded(answer["png"])

    def compare_answers(self, actual: Answer, expected: Answer, info: ModelInfo) -> str | None:
        if found := agreement.other_size(actual, expected):
            return found
        got, want = values_of(actual), values_of(expected)
        if got.shape != want.shape:
            return "the pixels differ: one picture is grey, and the other in colour"
        step = 0 if "range" in expected else 1  # 8-bit values may be rounded either way
        errors, slack = (np.abs(got - want) - step).clip(0) / _span(want), agreement.slack(info)
        if errors.mean() <= _MEAN_ERROR * slack and (errors > _LOCAL_ERROR * slack).mean() <= _EDGE_SHARE:
            return None
        return (
            f"the pixels differ by {errors.mean():.1%} of their range on average, and by up to "
            f"{errors.max():.0%}: they run from {got.min():.4g} to {got.max():.4g}, "
            f"and should from {want.min():.4g} to {want.max():.4g}"
        )

    def change(self, new: Answer, old: Answer, info: ModelInfo) -> Change:
        got, want = values_of(new), values_of(old)
        if got.shape != want.shape:
            return Change(math.inf)
        errors = np.abs(got - want) / _span(want)
        mean, worst = float(errors.mean()), float(errors.max())
        if worst <= _LOCAL_ERROR * agreement.slack(info):
            return Change(mean)
        return Change(
            mean, f"the pixels differ by {mean:.1%} of their range on average, and by up to {worst:.0%}"
        )


def _span(values: NDArray[Any]) -> float:
    return max(float(np.ptp(values)), 0.01 * float(np.abs(values).max())) or 1.0


def of_values(values: NDArray[Any], shown: tuple[float, float] | None = None) -> Answer:
    """The answer for one value per pixel. Its range holds every value, and `shown` too."""
    ends = [float(values.min()), float(values.max()), *(shown or ())]
    low, high = min(ends), max(ends)
    levels = np.empty(values.shape, np.uint16)
    step = max(1, _VALUES_AT_ONCE // values.shape[1])
    for top in range(0, len(values), step):
        strip = values[top : top + step].astype(np.float64)
        levels[top : top + step] = np.rint((strip - low) * (_WHITE / (high - low or 1)))
    # The PNG also travels without its JSON.
    notes = PngImagePlugin.PngInfo()
    notes.add_text("range", json.dumps([low, high]))
    png = masks.encoded(Image.fromarray(levels), notes)
    return {"size": list(values.shape), "png": png, "range": [low, high]}


def of_picture(picture: Image.Image) -> Answer:
    """The answer for an RGB picture."""
    return {"size": [picture.height, picture.width], "png": masks.encoded(picture)}


def values_of(answer: Answer) -> NDArray[np.float64]:
    """What `of_values` or `of_picture` was given."""
    levels = np.asarray(masks.decoded(answer["png"]), np.float64)
    if "range" not in answer:
        return levels
    low, high = answer["range"]
    return np.asarray(low + levels * ((high - low) / _WHITE))


def _is_depth(info: ModelInfo) -> bool:
    return "depth" in scores_name([spec.name for spec in info.outputs])


def _answer_size(planes: NDArray[Any], info: ModelInfo, placement: Placement) -> tuple[int, int]:
    """The picture's size, times the factor by which the model enlarges its input, unless it gives depth."""
    if _is_depth(info):
        return placement.picture_size
    sides = zip(planes.shape[-2:], info.recipe.size, strict=True)
    factor = max(1, min(cells / side for cells, side in sides))
    # An output a few cells larger than the input comes from the model's own padding.
    factor = round(4 * factor) / 4
    height, width = (round(side * factor) for side in placement.picture_size)
    if factor > 1 and height * width > _MAX_ENLARGED_PIXELS:
        raise LimitError(
            f"This model enlarges a picture {factor:g} times, which would give {width}x{height} pixels, "
            f"and the limit is {_MAX_ENLARGED_PIXELS:,}. Send a smaller picture."
        )
    return height, width


def _black_and_white(info: ModelInfo) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each channel. A picture comes out in the units that it went in with, unless it stays in 0..1."""
    mean, std = np.array(info.recipe.mean), np.array(info.recipe.std)
    if info.probabilities:
        return np.zeros(1), np.ones(1)
    return -mean / std, (info.recipe.pixel_scale - mean) / std


def _in_grey(
    planes: NDArray[Any], rows: Axis, columns: Axis, size: tuple[int, int], info: ModelInfo, options: Options
) -> Answer:
    shown = None
    if not _is_depth(info) and (info.probabilities or info.recipe.channels == "grey"):
        black, white = _black_and_white(info)
        shown = (float(black[0]), float(white[0]))
    values = np.empty(size, np.float32)
    seen = values[rows.seen, columns.seen]
    down, across, step = rows.cubic(), columns.cubic(), max(1, _VALUES_AT_ONCE // size[1])
    for top in range(0, len(seen), step):
        options.check()
        seen[top : top + step] = across.along(-1, down.part(top, step).along(-2, planes[0]))
    if shown:  # the cubic filter overshoots at an edge
        seen.clip(planes.min(), planes.max(), out=seen)
    if seen.shape != size:
        unseen = np.ones(size, bool)
        unseen[rows.seen, columns.seen] = False
        values[unseen] = seen.min(initial=shown[0] if shown else planes.max())
    return of_values(values, shown)


def _in_colour(
    planes: NDArray[Any], rows: Axis, columns: Axis, size: tuple[int, int], info: ModelInfo, options: Options
) -> Answer:
    black, white = (ends.astype(np.float32).reshape(-1, 1, 1) for ends in _black_and_white(info))
    levels = (planes - black) * (255 / (white - black))
    if info.recipe.channels == "bgr":
        levels = levels[::-1]
    inside = levels[:, rows.first : rows.last + 1, columns.first : columns.last + 1]
    clipped = float(np.mean((inside < -0.5) | (inside > 255.5)))
    pixels = np.zeros((*size, 3), np.uint8)
    seen = pixels[rows.seen, columns.seen]
    down, across, step = rows.cubic(), columns.cubic(), max(1, _VALUES_AT_ONCE // (3 * size[1]))
    for top in range(0, len(seen), step):
        options.check()
        strip = across.along(-1, down.part(top, step).along(-2, levels))
        seen[top : top + step] = np.rint(strip.clip(0, 255)).transpose(1, 2, 0)
    return {**of_picture(Image.fromarray(pixels)), "clipped": round(clipped, 6)}
