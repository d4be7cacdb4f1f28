"""The one preprocessing that export, self-check and server share."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from torchcrate.preprocessing.decode import decode
from torchcrate.preprocessing.geometry import lay_out
from torchcrate.preprocessing.recipe import Placement, Recipe


@dataclass(frozen=True)
class Prepared:
    array: NDArray[np.float32]  # normalised, (3, height, width)
    placement: Placement


def prepare(data: bytes, recipe: Recipe) -> Prepared:
    picture = decode(data)
    layout = lay_out((picture.height, picture.width), recipe)
    canvas = Image.new("RGB", recipe.size[::-1])
    scaled = picture.resize(layout.scaled[::-1], Image.Resampling[recipe.interpolation.upper()])
    canvas.paste(scaled, layout.offset[::-1])
    array = (np.asarray(canvas, np.float32) / 255 - np.float32(recipe.mean)) / np.float32(recipe.std)
    return Prepared(np.ascontiguousarray(array.transpose(2, 0, 1)), layout.placement)
