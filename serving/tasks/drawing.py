"""An answer, drawn on its picture."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from torchcrate.serving.tasks import masks
from torchcrate.serving.tasks.classes import colour

_MASK_OPACITY = 128
_LEGEND_LINES = 8


class Canvas:
    """`picture` is the upright one, in RGB, whose pixels the answer counts in."""

    def __init__(self, picture: Image.Image) -> None:
        self.picture = picture
        picture.info = {}  # what a task puts here is saved with the drawing
        self._pen = ImageDraw.Draw(picture)
        self._stroke = max(2, max(picture.size) // 400)
        self._font = ImageFont.load_default(6 * self._stroke)
        self.line_height = 8 * self._stroke

    def legend(self, items: list[dict[str, Any]], share: str) -> None:
        for line, item in enumerate(items[:_LEGEND_LINES]):
            self.caption((0, line * self.line_height), f"{item['label']} {item[share]:.1%}", item["index"])

    def detection(self, item: dict[str, Any]) -> None:
        index, (left, top, _, _) = item["index"], item["box"]
        if "mask" in item:
            self.tint(np.asarray(masks.decoded(item["mask"]["png"])), item["mask"]["box"][:2], index)
        self._pen.rectangle(item["box"], outline=tuple(colour(index)), width=self._stroke)
        for point in item.get("keypoints", []):
            if point.get("score", 1) > 0:  # a logit
                self._pen.circle((point["x"], point["y"]), 1.5 * self._stroke, tuple(colour(index)), "white")
        self.caption((left, max(0, top - self.line_height)), f"{item['label']} {item['score']:.0%}", index)

    def tint(self, inside: np.ndarray[Any, Any], corner: tuple[int, int], index: int) -> None:
        opacity = Image.fromarray(inside.astype(np.uint8) * _MASK_OPACITY)
        self.picture.paste(tuple(colour(index)), tuple(corner), opacity)  # type: ignore[arg-type]

    def caption(self, corner: tuple[float, float], text: str, index: int) -> None:
        left, top = corner
        width = self._pen.textlength(text, self._font) + 2 * self._stroke
        self._pen.rectangle((left, top, left + width, top + self.line_height), tuple(colour(index)))
        self._pen.text((left + self._stroke, top), text, "black" if index else "white", self._font)
