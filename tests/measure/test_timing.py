import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchcrate.builder.measure.timing import Effort, Timing, interleave, percentile


@given(st.lists(st.floats(0, 1e6), min_size=1), st.floats(0, 100))
def test_a_percentile_is_a_value_with_that_share_at_or_below_it(values, percent):
    found = percentile(values, percent)
    assert found in values
    assert sum(value <= found for value in values) >= len(values) * percent / 100
    assert sum(value < found for value in values) <= len(values) * percent / 100


def test_figures_follow_from_the_median_batch():
    timing = Timing.of([0.1] * 98 + [0.5, 9.0], batch_size=4)
    assert (timing.runs, timing.median_ms, timing.p99_ms) == (100, 100, 500)
    assert (timing.ms_per_image, timing.images_per_second) == (25, pytest.approx(40))


def test_jobs_take_turns_and_each_round_starts_with_another():
    order = []
    interleave({name: lambda name=name: order.append(name) for name in "abc"}, Effort(3))
    assert "".join(order) == "abcbcacab"


def test_work_that_a_job_only_queued_is_counted_to_that_job():
    now, queued = [0], [100]  # left over from the warm-up

    def synchronise():
        now[0] += sum(queued)
        queued.clear()

    jobs = {"slow": lambda: queued.append(7), "quick": lambda: queued.append(1)}
    assert interleave(jobs, Effort(2), synchronise, lambda: now[0]) == {"slow": [7, 7], "quick": [1, 1]}


def test_a_fast_job_gets_more_runs_than_the_least():
    ticks = itertools.count()
    seconds = interleave({"job": lambda: None}, Effort(2, seconds=30), clock=lambda: next(ticks))
    assert 2 < len(seconds["job"]) <= 15
