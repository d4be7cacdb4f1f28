"""What counts as another answer, and by how much, for each task and for a hook's result."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.serving.folders import info
from torchcrate.builder.compare import results
from torchcrate.builder.compare.answers import Judge
from torchcrate.preprocessing.recipe import Placement
from torchcrate.serving import tasks
from torchcrate.serving.folder import ModelFolder, TensorSpec
from torchcrate.serving.tasks import masks
from torchcrate.serving.tasks.base import Options


def planes(*spots):
    """Two classes' scores, with class 1 in 2x2 squares."""
    scores = np.zeros((2, 32, 32))
    for at in spots:
        scores[1, at : at + 2, at : at + 2] = 1
    return scores


def box(left, score=0.8):
    return {"boxes": [[left, 0, left + 16, 16]], "labels": [1], "scores": [score]}


def crowd(last_score):
    boxes = [[0, 0, 16, 16]] * 12
    return {"boxes": boxes, "labels": range(12), "scores": [0.9] * 11 + [last_score]}


def joints(x):
    return {"keypoints": [[[1, 1]] * 16 + [[x, 1]]]}


AND_A_SPECK = {"boxes": [[0, 0, 16, 16], [30, 30, 32, 32]], "labels": [1, 1], "scores": [0.8, 0.9]}
RAMP = np.tile(np.linspace(0, 1, 32), (1, 32, 1))
# The task, the old and the new outputs, the amount, and the words, or None if the answers agree.
CASES = [
    ("classification", [0.7, 0.3], [0.695, 0.305], 0.005, None),
    ("classification", [0.9, 0.1], [0.7, 0.3], 0.2, "the scores differ"),
    ("classification", [0.501, 0.499], [0.499, 0.501], 0.002, "the best class is 'class 1'"),
    ("classification", [0.501], [0.499], 0.002, "the best class"),
    ("multilabel", [0.9, 0.901], [0.901, 0.9], 0.001, None),
    ("multilabel", [0.9, 0.501], [0.9, 0.499], 0.002, "'class 1' crosses 0.5"),
    ("multilabel", [0.9, 0.1], [0.9, 0.3], 0.2, "has 0.3 instead of 0.1$"),
    ("embedding", [3, 4], [3, 4.005], 0.001, None),
    ("embedding", [3, 4], [6, 8], 1, "differ in length, 10 instead of 5$"),
    ("embedding", [3, 4], [3, 4, 0], math.inf, "3 values instead of 2"),
    ("embedding", [3, 4], [3.08, 3.94], 0.02, "moves by 2.0%"),
    ("raw", [3, 4], [3, 4.001], 0.0002, None),
    ("raw", [3, 4], [3, 5], 0.2, r"out\[1\] is 5 instead of 4"),
    ("raw", [[600, 0.1]], [[600, 0.7]], 0.001, r"out\[0\]\[1\] is 0.7 instead of 0.1"),
    ("raw", 100, 101, 0.01, "out is 101 instead of 100"),
    ("image", RAMP, RAMP + planes(0)[1] / 2, 2 / 1024, "by up to 50%"),
    ("image", RAMP, RAMP + 0.001, 0.001, None),
    ("image", RAMP, RAMP + 0.25, 0.25, "the pixels differ by 25.0%"),
    ("segmentation", planes(2, 9, 20), planes(2, 9), 4 / 1024, "4 pixels have another class"),
    ("segmentation", planes(2, 9, 20), planes(2, 9, 21), 6 / 1024, None),
    ("segmentation", planes(9), planes(), 4 / 1024, "'class 1' loses 4 of its 4 pixels"),
    ("segmentation", planes(), planes(9), 4 / 1024, "'class 1' gains 4"),
    ("detection", box(0), box(0, 0.805), 0.005, None),
    ("detection", box(0), box(0, 0.5), 0.3, "0.500 instead of 0.800$"),
    ("detection", box(0), box(8), 0.8 * 2 / 3, "the boxes differ"),
    ("detection", box(0, 0.01), box(0), 0.8, "should not be there"),
    ("detection", crowd(0.45), crowd(0.1), 0.35, "0.100 instead of 0.450$"),
    ("detection", box(0) | joints(5), box(0) | joints(15), 0, "1 of 17 are more than 2 pixels off"),
    ("detection", box(0), box(0) | joints(5), 0, "now have keypoints"),
    ("detection", AND_A_SPECK, box(0), 0.9, r"at \[30.0, 30.0, 32.0, 32.0\].*is missing"),
]


@pytest.mark.parametrize(("task", "old", "new", "amount", "words"), CASES)
def test_each_task(task, old, new, amount, words):
    model = info(task=task, probabilities=True, outputs=(TensorSpec("out", "float32", (-1,)),))

    def answer(outputs):
        named = outputs if isinstance(outputs, dict) else {"out": outputs}
        row = {name: np.array(values, float) for name, values in named.items()}
        return tasks.named(task).answer(row, model, Placement((32, 32), (1, 1), (0, 0)), Options())

    folder = ModelFolder(Path(), model)
    change = Judge(folder, folder).change(answer(new), answer(old))
    assert change.amount == pytest.approx(amount, abs=1e-4)
    assert re.search(words, change.finding) if words else change.finding is None


def test_every_task_has_a_case():
    assert {case[0] for case in CASES} == set(tasks.TASKS)


def test_a_hooks_result():
    def png(pixels):
        return {"any": masks.encoded(Image.fromarray(np.asarray(pixels, np.uint8)))}

    grey, dot = np.full((64, 64), 200), np.pad([[1]], (0, 63))
    for old, new in [({"a": [0.5, 0.0]}, {"a": [0.5001, 1e-7]}), (1, 1.0), (png(grey), png(grey + dot))]:
        assert results.change(new, old, 1).finding is None
    for old, new in [
        ({"a": 1}, {"a": 1, "b": 1}),
        ([1], [1, 1]),
        (100_000, 100_001),
        (0.002, 0.003),
        (1, True),
        ("yes", "no"),
        ([None], [0]),
        (png(0 * dot), png(dot)),
        (png(grey), png(grey + 1)),
        (png(grey), png(grey[1:])),
    ]:
        assert results.change(new, old, 1).finding, (old, new)
    worst = results.change({"a": [0.9, 2.0]}, {"a": [1.0, 4.0]}, 1)
    assert (worst.amount, worst.finding) == (0.5, "result['a'][1] is 2.0 instead of 4.0")
