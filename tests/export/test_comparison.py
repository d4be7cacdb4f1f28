import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchcrate.serving.comparison import compare

TOLERANCE = 1e-4


def error(actual, expected, task="raw"):
    return compare(actual, expected, task, TOLERANCE).error


def floats(*values):
    return np.array(values, np.float32)


@given(st.floats(1e-20, 1e20))
def test_the_error_is_relative(scale):
    expected = floats(3, 4) * np.float32(scale)
    assert error({"y": expected * np.float32(1.01)}, {"y": expected}) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ({"y": floats(1, math.nan)}, {"y": floats(1, math.nan)}),
        ({"y": floats(1, math.inf)}, {"y": floats(1, math.inf)}),
        ({"y": floats(1, 1)}, {"y": floats(1)}),
        ({"y": floats(1)}, {"y": np.array([1])}),
        ({"y": floats(1e-9)}, {"y": floats(0)}),
        ({"y": floats(1)}, {"y": floats(1), "z": floats(1)}),
        ({}, {}),
    ],
)
def test_outputs_of_another_kind_never_match(actual, expected):
    assert error(actual, expected) == math.inf


def test_a_large_output_does_not_hide_a_small_one():
    gap = compare({"a": floats(1e9), "b": floats(2)}, {"a": floats(1e9), "b": floats(1)}, "raw", TOLERANCE)
    assert (gap.error, gap.what) == (1, "the output 'b'")


def test_integers_match_exactly():
    assert error({"index": np.array([100_001, 5])}, {"index": np.array([100_000, 5])}) == 0.5


def found(*detections):
    """From (left edge, label, score)."""
    return {
        "boxes": floats(*([x, 0, x + 10, 10] for x, _, _ in detections)).reshape(-1, 4),
        "labels": np.array([label for _, label, _ in detections], np.int64),
        "scores": floats(*(score for _, _, score in detections)),
        "masks": floats(*([label, 1] for _, label, _ in detections)).reshape(-1, 2),
    }


THREE = [(0, 1, 0.9), (0, 2, 0.9), (50, 3, 0.6)]


@given(st.permutations(THREE))
def test_detections_match_in_any_order(shuffled):
    assert error(found(*shuffled), found(*THREE), "detection") == 0


@pytest.mark.parametrize(
    "changed",
    [
        [],
        THREE[:2],
        THREE[1:],
        [*THREE, (80, 1, 0.5)],
        [*THREE[:2], (50.1, 3, 0.6)],
        [*THREE[:2], (50, 4, 0.6)],
        [*THREE[:2], (50, 3, 0.601)],
        [*THREE, THREE[0]],
    ],
)
def test_a_detection_that_is_missing_new_or_changed_is_noticed(changed):
    assert error(found(*changed), found(*THREE), "detection") > TOLERANCE
    assert error(found(*THREE), found(*changed), "detection") > TOLERANCE


def test_masks_belong_to_their_detections():
    swapped = {**found(*THREE), "masks": found(*reversed(THREE))["masks"]}
    assert error(swapped, found(*THREE), "detection") > TOLERANCE


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([(90, 1, 0.050001)], []),  # on the score threshold
        ([(90, 1, 0.4)], [(200, 2, 0.400001)]),  # for the last place
        ([(90, 1, 0.7)], [(92, 1, 0.700001)]),  # in non-maximum suppression
    ],
)
def test_a_tie_may_fall_either_way(one, other):
    sure = [(300 + 20 * n, 1, 0.9) for n in range(9)]
    assert error(found(*sure, *one), found(*sure, *other), "detection") == 0


def test_ties_excuse_only_a_few_detections():
    def shifted(by):
        return found((0, 1, 0.01), *((20 * n + by, 1, 0.01) for n in range(1, 10)))

    assert error(shifted(2), shifted(0), "detection") == math.inf
