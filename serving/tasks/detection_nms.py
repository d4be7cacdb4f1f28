"""Non-maximum suppression, for a detector that returns a box and class logits at every place on its grid.

Outside the model it needs no operator whose shape depends on the picture, so every format holds the model.
"""

from collections.abc import Collection

import numpy as np

from torchcrate.serving.outputs import Row

# These are Ultralytics' defaults.
MAX_OVERLAP = 0.7
MAX_DETECTIONS = 300
_MAX_CANDIDATES = 30_000
_CLASS_OFFSET = np.float32(7680)  # moves each class's boxes out of reach of the others


def has_candidates(names: Collection[str]) -> bool:
    """`boxes` is [places, 4] and `class_logits` is [places, classes]."""
    return "boxes" in names and "class_logits" in names and "scores" not in names


def suppressed(row: Row, min_score: float) -> Row:
    """The `boxes`, `labels` and `scores` that remain, best first. Each place stands for its best class."""
    logits = row["class_logits"]
    scores = np.exp(-np.logaddexp(0, -logits.max(axis=1)))
    places = np.flatnonzero(scores >= min_score)
    places = places[np.argsort(-scores[places], kind="stable")[:_MAX_CANDIDATES]]
    boxes, labels = row["boxes"][places], logits[places].argmax(axis=1)
    left, top, right, bottom = (boxes + labels[:, None].astype(np.float32) * _CLASS_OFFSET).T
    areas = (right - left) * (bottom - top)
    kept: list[int] = []
    waiting = np.arange(len(places))
    while waiting.size and len(kept) < MAX_DETECTIONS:
        best, rest = waiting[0], waiting[1:]
        kept.append(best)
        width = np.minimum(right[rest], right[best]) - np.maximum(left[rest], left[best])
        height = np.minimum(bottom[rest], bottom[best]) - np.maximum(top[rest], top[best])
        shared = width.clip(0) * height.clip(0)
        waiting = rest[(shared == 0) | (shared <= MAX_OVERLAP * (areas[rest] + areas[best] - shared))]
    return {"boxes": boxes[kept], "labels": labels[kept], "scores": scores[places[kept]]}
