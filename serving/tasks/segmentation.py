"""A class for each of the picture's pixels, and each class's area."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchcrate.preprocessing.recipe import Placement
from torchcrate.serving.tasks import masks
from torchcrate.serving.tasks.classes import Labels, colour, named

_PALETTE_SIZE = 256
_PALETTE = b"".join(map(colour, range(_PALETTE_SIZE)))
_ROWS_AT_ONCE = 256
_SCORES_AT_ONCE = 1 << 18


def answer(
    scores: NDArray[Any],
    are_probabilities: bool,
    labels: Labels,
    placement: Placement,
    input_size: tuple[int, int],
    check: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    height, width = placement.picture_size
    count = max(len(scores), 2)
    winners = np.empty(scores.shape[1:], np.uint8 if count <= _PALETTE_SIZE else np.uint16)
    # In strips, because argmax copies its input.
    step = max(1, _SCORES_AT_ONCE // scores[:, 0].size)
    for top in range(0, len(winners), step):
        check()
        winners[top : top + step] = _winners(scores[:, top : top + step], are_probabilities)
    mask = masks.in_picture(winners, placement, input_size, (0, 0, width, height))
    # bincount widens its input to 8 bytes a pixel, which is much for a large photograph.
    strips = (mask[top : top + _ROWS_AT_ONCE].ravel() for top in range(0, height, _ROWS_AT_ONCE))
    areas = np.sum([np.bincount(strip, minlength=count) for strip in strips], axis=0).tolist()
    check()
    picture = Image.fromarray(mask)
    if count <= _PALETTE_SIZE:
        picture.putpalette(_PALETTE)
    classes = [
        {
            **named(index, labels),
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
