import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import REPOSITORY
from torchcrate.serving import tasks

TOLERANCE = 1e-4


def error(actual, expected, task="raw"):
    return tasks.named(task).compare(actual, expected, TOLERANCE).error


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
    actual, expected = {"a": floats(1e9), "b": floats(2)}, {"a": floats(1e9), "b": floats(1)}
    gap = tasks.named("raw").compare(actual, expected, TOLERANCE)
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


def crowd(count=100, best=0.45):
    """Detections that do not overlap, with falling scores."""
    return [(20 * n, 1, best - 0.0015 * n) for n in range(count)]


def matches(one, other):
    results = {error(found(*a), found(*b), "detection") <= TOLERANCE for a, b in ((one, other), (other, one))}
    assert len(results) == 1
    return results.pop()


def test_keypoint_rcnn_matches_itself_on_another_thread_count():
    """At 800 pixels, with seeded weights: one more proposal gets through, and pushes the last place out."""
    with np.load(REPOSITORY / "tests" / "fixtures" / "keypointrcnn-rows.npz") as stored:
        saved, eager = (
            {name: stored[f"{side}_{name}"] for name in ("boxes", "labels", "scores")}
            for side in ("saved", "eager")
        )
    assert error(saved, eager, "detection") < TOLERANCE
    assert error(eager, saved, "detection") < TOLERANCE
    for name in ("boxes", "scores"):
        assert error({**saved, name: saved[name] * np.float32(1.0005)}, eager, "detection") > TOLERANCE


NEW = (5000, 1, 0.4007)


@pytest.mark.parametrize(
    "other",
    [
        [*crowd(), NEW],
        [*crowd(99), NEW],  # it pushes the last place out
        [*crowd(98), NEW, (5020, 1, 0.3807)],
        [*crowd()[:50], *crowd()[51:], (1001, 1, 0.4007)],  # it suppresses its neighbour
    ],
)
def test_a_long_list_may_differ_by_a_proposal_or_two(other):
    assert matches(crowd(), other)


def replaced(index, detection):
    return [detection if n == index else own for n, own in enumerate(crowd())]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (crowd(), [*crowd(97), NEW, (5020, 1, 0.3807), (5040, 1, 0.3607)]),
        (crowd(), crowd(95)),  # another cut-off
        (crowd(), [*crowd(99), (5000, 1, 0.9)]),
        (crowd(best=0.95), crowd(best=0.95)[1:]),
        (crowd(20), [*crowd(19), (5000, 1, 0.4407)]),
        (crowd(), replaced(50, (1000, 2, 0.375))),
        (crowd(), replaced(50, (5000, 1, 0.375))),
        (crowd(), replaced(50, (1000, 1, 0.4007))),
        (crowd(), replaced(50, (1000, 1, 0.1))),
        (crowd(), [(x, label, score * 1.0005) for x, label, score in [*crowd(99), NEW]]),
    ],
)
def test_a_real_difference_in_a_long_list_is_noticed(one, other):
    assert not matches(one, other)


@pytest.mark.parametrize(("shift", "excused"), [(10 / 3, True), (3.5, False)])
def test_an_overlap_on_the_threshold_of_suppression_may_fall_either_way(shift, excused):
    sure = crowd(10, best=0.95)  # a shift by a third leaves an overlap of 0.5
    assert matches(sure, [*sure, (shift, 1, 0.8)]) == excused


def test_several_detections_may_lie_on_the_score_threshold():
    assert matches(crowd(10), [*crowd(10), (5000, 1, 0.050001), (5020, 1, 0.050002)])


def people(count):
    random = np.random.default_rng(0)
    row = found(*((n % 5, n, 0.9) for n in range(count)))
    row["keypoints"] = random.uniform(0, 10, (count, 17, 3)).astype(np.float32)
    row["keypoints_scores"] = random.uniform(1, 9, (count, 17)).astype(np.float32)
    return row


@pytest.mark.parametrize(
    ("count", "which", "pixels", "score", "excused"),
    [
        (2, np.s_[0, 3], 1, 0, True),
        (100, np.s_[0, 3], 7, 0, True),
        (2, np.s_[0, 3], 7, 0, False),
        (2, np.s_[0, 3], 1, 0.002, False),
        (2, np.s_[:, 3], 1, 0, False),
        (100, np.s_[0, :], 1, 0, False),
        (100, np.s_[:3, 3], 7, 0, False),
    ],
)
def test_only_a_few_keypoints_may_move_to_an_equal_peak(count, which, pixels, score, excused):
    moved = people(count)
    moved["keypoints"][(*which, 0)] += pixels
    moved["keypoints_scores"][which] += score
    assert (error(moved, people(count), "detection") <= TOLERANCE) == excused


@pytest.mark.parametrize(("wider", "excused"), [([0], True), ([], False), ([0, 1, 2], False)])
def test_a_box_that_rounds_up_to_another_size_has_other_keypoints(wider, excused):
    other = people(3)
    other["boxes"][wider, 2] += 1e-5
    other["keypoints"][0, :, 0] += 0.4
    other["keypoints_scores"][0] += 0.05
    assert (error(other, people(3), "detection") <= TOLERANCE) == excused
