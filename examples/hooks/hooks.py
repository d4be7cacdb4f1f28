"""Sorts the photos that people upload to a pet shelter's site, with an ImageNet classifier."""

import blurhash
import numpy as np
from PIL import ImageOps

# ImageNet's classes for each animal, and the least score at which nobody needs to look.
ANIMALS = {"dog": (range(151, 269), 0.6), "cat": (range(281, 286), 0.4)}


def preprocess(picture):
    """Many photos are scans or screenshots. Cut off their margin."""
    return ImageOps.crop(picture, min(picture.size) // 20)


def postprocess(answer, outputs, picture):
    (logits,) = outputs.values()
    scores = np.exp(logits - logits.max())
    scores /= scores.sum()
    totals = {animal: scores[classes].sum() for animal, (classes, _) in ANIMALS.items()}
    animal = max(totals, key=totals.get)
    return {
        "animal": animal if totals[animal] >= ANIMALS[animal][1] else "ask a person",
        "score": totals[animal],
        "looks_like": answer["predictions"][0].get("label"),
        # A few characters that the site shows as a blur while the photo loads.
        "placeholder": blurhash.encode(np.asarray(picture.resize((16, 16))).tolist()),
    }
