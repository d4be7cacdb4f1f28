import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.serving.process import PATIENCE
from torchcrate.serving.server import batcher as batching
from torchcrate.serving.server.batcher import Batcher, batch_sizes


class Doubler:
    """Fails on any batch with a negative number."""

    def __init__(self):
        self.batches = []

    def run(self, batch):
        self.batches.append(batch.tolist())
        if (batch < 0).any():
            raise ValueError("negative")
        return [{"twice": 2 * number} for number in batch]

    def healthy(self):
        return True


def new_batcher(largest):
    return Batcher(largest, lambda size, seconds: None)


def run_to_the_end(batcher):
    batcher.close()
    batcher.run(model := Doubler())
    return model.batches


@pytest.mark.parametrize(("largest", "sizes"), [(1, [1]), (6, [1, 2, 4, 6]), (8, [1, 2, 4, 8])])
def test_few_shapes_need_warming(largest, sizes):
    assert batch_sizes(largest) == sizes


@given(st.integers(1, 12), st.lists(st.sampled_from(["good", "good", "bad", "cancelled"]), max_size=40))
def test_each_row_gets_its_own_outcome_from_a_warm_shape(largest, fates):
    batcher = new_batcher(largest)
    numbers = [-n if fate == "bad" else n for n, fate in enumerate(fates, 1)]
    futures = batcher.submit(np.array(numbers))
    for future, fate in zip(futures, fates, strict=True):
        if fate == "cancelled":
            future.cancel()
    batches = run_to_the_end(batcher)
    assert {len(batch) for batch in batches} <= set(batcher.sizes)
    for number, future, fate in zip(numbers, futures, fates, strict=True):
        if fate == "good":
            assert future.result(0) == {"twice": 2 * number}
        elif fate == "bad":
            assert future.exception(0).status == 500
        else:
            assert not any(number in batch for batch in batches)


@given(st.integers(1, 12), st.integers(0, 40))
def test_rows_run_once_in_order_and_in_full_batches(largest, count):
    batcher = new_batcher(largest)
    batcher.submit(np.arange(count))
    batches = run_to_the_end(batcher)
    assert [number for batch in batches for number in batch] == list(range(count))
    assert all(len(batch) == largest for batch in batches[: count // largest])


@given(st.integers(1, 8), st.integers(1, 3), st.lists(st.integers(1, 5), min_size=1, max_size=12))
def test_threads_that_submit_while_it_runs_get_their_own_rows(largest, instances, lengths):
    batcher, models = new_batcher(largest), [Doubler() for _ in range(instances)]
    runners = [threading.Thread(target=batcher.run, args=[model], daemon=True) for model in models]
    for runner in runners:
        runner.start()
    requests = [100 * n + np.arange(length) for n, length in enumerate(lengths)]
    with ThreadPoolExecutor(4) as pool:
        submitted = list(pool.map(batcher.submit, requests))
    for rows, futures in zip(requests, submitted, strict=True):
        assert [future.result(PATIENCE)["twice"] for future in futures] == (2 * rows).tolist()
    batcher.close()
    for runner in runners:
        runner.join()
    assert sum(len(batch) for model in models for batch in model.batches) == sum(lengths)


def test_a_lone_row_runs_without_any_wait(monkeypatch):
    batcher = new_batcher(8)
    monkeypatch.setattr(threading.Condition, "wait", lambda *_: pytest.fail("it waited for company"))
    (future,) = batcher.submit(np.array([1]))
    future.add_done_callback(lambda _: batcher.close())
    batcher.run(model := Doubler())
    assert model.batches == [[1]]


def test_a_cancelled_row_frees_its_memory_at_once():
    batcher, inputs = new_batcher(1), np.zeros((1, 3))
    (future,) = batcher.submit(inputs)
    watched = weakref.ref(inputs)
    del inputs
    assert watched() is not None
    future.cancel()
    assert watched() is None


@pytest.fixture
def clock(monkeypatch):
    """The batcher's time, which passes only when the test says so."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, perf_counter=time.perf_counter)
    monkeypatch.setattr(batching, "time", clock)
    return clock


class Held(Doubler):
    """Stays inside its run until it is let go."""

    def __init__(self, batcher):
        super().__init__()
        self.entered, self.go = threading.Event(), threading.Event()
        self.thread = threading.Thread(target=batcher.run, args=[self], daemon=True)
        self.thread.start()
        assert self.entered.wait(PATIENCE)

    def run(self, batch):
        self.entered.set()
        self.go.wait(PATIENCE)
        return super().run(batch)


def test_the_timeout_is_a_runs_and_not_the_queues(clock):
    batcher = Batcher(2, lambda size, seconds: None, timeout=10)

    class Slow(Doubler):
        def run(self, batch):
            clock.now += 9
            assert batcher.check_time() == 1
            return super().run(batch)

    futures = batcher.submit(np.array([1, -2, 3, 4, 5]))
    batcher.close()
    batcher.run(Slow())
    assert [future.result(0)["twice"] for future in futures if not future.exception(0)] == [2, 6, 8, 10]
    clock.now += 100
    assert batcher.check_time() == 10 and batcher.fault is None


def test_each_instance_has_its_own_deadline_and_one_hang_ends_all_new_work(clock):
    batcher = Batcher(1, lambda size, seconds: None, timeout=10)
    hangs, finishes, hangs_later, waits = batcher.submit(np.arange(4))
    models = [Held(batcher)]
    clock.now = 6
    models += [Held(batcher), Held(batcher)]
    assert batcher.check_time() == 4 and batcher.fault is None

    clock.now = 10
    assert batcher.check_time() == 6 and batcher.fault == "model hung"
    (comes_later,) = batcher.submit(np.array([9]))
    assert [future.exception(0).status for future in (hangs, waits, comes_later)] == [500, 503, 503]
    models[1].go.set()
    assert finishes.result(PATIENCE) == {"twice": 2} and not hangs_later.done()

    clock.now = 16
    batcher.check_time()
    assert hangs_later.exception(0).status == 500
    batcher.close()
    for model in models:
        model.go.set()
        model.thread.join()
    assert hangs.exception(0).status == 500 and batcher.fault == "model hung"


def test_a_device_that_hangs_while_idle_is_a_fault_too(clock, monkeypatch):
    monkeypatch.setattr(batching, "_IDLE_CHECK_SECONDS", 0)
    batcher = Batcher(1, lambda size, seconds: None, timeout=10)

    class Stuck(Doubler):
        def healthy(self):
            clock.now += 10
            batcher.check_time()
            batcher.close()
            return True

    batcher.run(Stuck())
    assert batcher.fault == "model hung"
