import asyncio
import threading
import time

import pytest

from tests.serving.process import PATIENCE
from torchcrate.serving.errors import RequestError
from torchcrate.serving.server.memory_budget import Scratch
from torchcrate.serving.server.thread_pool import ThreadPool


def test_work_runs_in_parallel_up_to_the_memory_bound():
    running, counts = set(), []
    three_at_once = threading.Barrier(3, timeout=PATIENCE)

    def work(job):
        job.reserve(30)
        running.add(threading.get_ident())
        three_at_once.wait()
        time.sleep(0.005)
        counts.append(len(running))
        running.remove(threading.get_ident())

    async def main():
        pool = ThreadPool(8, Scratch(100))
        await asyncio.gather(*(pool.run(work) for _ in range(24)))

    asyncio.run(main())
    assert max(counts) == 3


def test_work_past_the_bound_is_refused_and_a_failure_frees_its_memory():
    def fail(job):
        job.reserve(100)
        raise ValueError

    async def main():
        pool = ThreadPool(1, Scratch(100))
        with pytest.raises(RequestError, match="TORCHCRATE_DECODE_MEMORY_MB"):
            await pool.run(lambda job: job.reserve(101))
        with pytest.raises(ValueError):
            await pool.run(fail)
        await asyncio.wait_for(pool.run(lambda job: job.reserve(100)), PATIENCE)

    asyncio.run(main())


def test_a_hook_is_still_timed_after_its_request_is_cancelled_twice():
    """As when another picture of the request is bad, and then the client leaves."""
    entered, go = threading.Event(), threading.Event()

    def hang(job):
        with job.timed("preprocess"):
            entered.set()
            go.wait(PATIENCE)

    async def main():
        pool = ThreadPool(1, Scratch(1))
        task = asyncio.create_task(pool.run(hang))
        await asyncio.to_thread(entered.wait, PATIENCE)
        for _ in range(2):
            task.cancel()
            await asyncio.wait([task], timeout=0.01)
        timed = pool.longest_hook()
        go.set()
        await asyncio.wait([task])
        assert timed and timed[1] == "preprocess" and task.cancelled()

    asyncio.run(main())


def test_cancelled_work_that_has_not_begun_is_dropped():
    done, go = [], threading.Event()

    async def main():
        pool = ThreadPool(1, Scratch(1))
        jobs = [lambda _: go.wait(PATIENCE), lambda _: done.append("dropped"), lambda _: done.append("kept")]
        first, dropped, kept = (asyncio.create_task(pool.run(job)) for job in jobs)
        await asyncio.sleep(0)
        dropped.cancel()
        await asyncio.wait([dropped])
        go.set()
        await asyncio.gather(first, kept)

    asyncio.run(main())
    assert done == ["kept"]
