"""Hold a server at ten times its capacity, with bad pictures mixed in.

    .venv/bin/python scripts/soak.py out/resnet50_gpu_224_1

Starts its own server on loopback. Exits 1 unless every request gets its right answer or a 429, memory stays
flat, and the server then stops cleanly. Prints one JSON object.
"""

import argparse
import asyncio
import io
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from PIL import Image

from torchcrate.preprocessing.decode import decode
from torchcrate.serving.errors import FolderError
from torchcrate.serving.folder import ModelFolder

MOST_OPEN_REQUESTS = 900  # under the usual limit of 1024 open files
ANSWER_SECONDS = 120
GROWTH_SHARE, GROWTH_MIB = 0.05, 16  # together, the growth that still counts as flat


@dataclass
class Case:
    body: bytes
    status: int
    answer: Any = None


def make_cases(folder: ModelFolder) -> list[Case]:
    """Eight different good pictures, so that a swapped answer shows, and four bad ones."""

    def saved(picture: Image.Image, kind: str) -> bytes:
        picture.save(file := io.BytesIO(), kind)
        return file.getvalue()

    sample = decode(folder.sample_file.read_bytes()).resize((500, 375))
    good = [saved(sample.rotate(45 * turn), "JPEG") for turn in range(8)]
    return [
        *(Case(body, 200) for body in good),
        Case(good[0][: len(good[0]) // 2], 400),
        Case(b"not a picture", 400),
        Case(saved(Image.new("1", (9000, 9000)), "PNG"), 422),
        Case(saved(Image.new("L", (2000, 2)), "PNG"), 422),
    ]


def is_close(given: Any, expected: Any) -> bool:
    """Another batch size changes the last digits of numbers, and single pixels of masks."""
    if isinstance(expected, dict):
        return all(is_close(given.get(key), expected[key]) for key in expected.keys() - {"mask", "pixels"})
    if isinstance(expected, list):
        return len(given) == len(expected) and all(map(is_close, given, expected))
    if isinstance(expected, float):
        return bool(abs(given - expected) <= 1e-3 * max(1, abs(expected)))
    return bool(given == expected)


async def ask(session: aiohttp.ClientSession, case: Case) -> str:
    try:
        async with session.post("/predict?top_k=1", data=case.body) as response:
            answer = await response.json()
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"no answer ({type(error).__name__})"
    if response.status not in (429, case.status):
        return f"unexpected {response.status}"
    if response.status == 200:
        case.answer = case.answer or answer
        return "200" if is_close(answer, case.answer) else "wrong answer"
    return str(response.status)


async def measure_capacity(session: aiohttp.ClientSession, cases: list[Case], seconds: float) -> float:
    """Good pictures per second, for clients that each wait for their answer."""
    started, answered = time.monotonic(), 0

    async def client(case: Case) -> None:
        nonlocal answered
        while time.monotonic() - started < seconds:
            outcome = await ask(session, case)
            answered += outcome == "200"

    await asyncio.gather(*(client(case) for case in cases * 2 if case.status == 200))
    return answered / (time.monotonic() - started)


async def flood(
    session: aiohttp.ClientSession, cases: list[Case], rate: float, seconds: float
) -> Counter[str]:
    """Send on a fixed schedule, whatever the server does."""
    outcomes: Counter[str] = Counter()
    waiting: set[asyncio.Task[str]] = set()

    def count(task: asyncio.Task[str]) -> None:
        waiting.remove(task)
        outcomes[task.result()] += 1

    started = time.monotonic()
    for number, case in enumerate(itertools.islice(itertools.cycle(cases), round(rate * seconds))):
        await asyncio.sleep(started + number / rate - time.monotonic())
        if len(waiting) >= MOST_OPEN_REQUESTS or time.monotonic() > started + seconds + 5:
            outcomes["not sent"] += 1
            continue
        waiting.add(task := asyncio.create_task(ask(session, case)))
        task.add_done_callback(count)
    while waiting:
        await asyncio.wait(waiting)
    return outcomes


async def watch_memory(server: psutil.Process, seconds: float) -> list[float]:
    """The median resident MiB of each fifth of the run, over the server and its workers."""
    samples = []
    for _ in range(100):
        await asyncio.sleep(seconds / 100)
        samples.append(sum(one.memory_info().rss for one in [server, *server.children()]) / 2**20)
    return [round(statistics.median(samples[start : start + 20]), 1) for start in range(0, 100, 20)]


async def soak(url: str, pid: int, cases: list[Case], seconds: float, factor: float) -> dict[str, Any]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(ANSWER_SECONDS)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        outcomes = Counter(
            [await ask(session, case) for case in cases]
        )  # alone: these answers are the right ones
        capacity = await measure_capacity(session, cases, min(10, seconds / 4))
        # Bad pictures cost little, so they come on top of the good ones' rate.
        rate = factor * capacity * len(cases) / sum(case.status == 200 for case in cases)
        flooded, memory = await asyncio.gather(
            flood(session, cases, rate, seconds), watch_memory(psutil.Process(pid), seconds)
        )
    return {
        "capacity_per_second": round(capacity, 1),
        "offered_per_second": round(rate, 1),
        "seconds": seconds,
        "outcomes": dict(outcomes + flooded),
        "memory_mib": memory,
    }


def problems_in(report: dict[str, Any]) -> list[str]:
    outcomes, memory = report["outcomes"], report["memory_mib"]
    problems = [f"{count} times: {what}" for what, count in outcomes.items() if not what.isdigit()]
    if "not sent" in outcomes:
        problems.append("This machine could not offer the load: use a slower model.")
    if "429" not in outcomes:
        problems.append("The server was never overloaded.")
    # The first fifth fills the queue.
    if max(memory[2:]) > memory[1] * (1 + GROWTH_SHARE) + GROWTH_MIB:
        problems.append(f"Memory grew from {memory[1]} to {max(memory[2:])} MiB.")
    if report["exit_status"] != 0:
        problems.append(f"The server ended with status {report['exit_status']}.")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder that `torchcrate export` wrote")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--factor", type=float, default=10, help="the load, in multiples of the capacity")
    arguments = parser.parse_args()
    if not (0 < arguments.seconds <= 86_400 and 0 < arguments.factor <= 100):
        parser.error("--seconds goes up to 86400, and --factor up to 100")
    try:
        cases = make_cases(ModelFolder.open(arguments.folder))
    except FolderError as error:
        parser.error(str(error))
    command = [sys.executable, "-m", "torchcrate.builder.cli", "serve", "--host=127.0.0.1", "--port=0"]
    environment = {**os.environ, "TORCHCRATE_LOG_LEVEL": "warning", "TORCHCRATE_TOKEN": ""}
    with subprocess.Popen(
        [*command, arguments.folder], env=environment, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stdout
            if not (url := server.stdout.readline().strip()):
                return 1  # its log says why
            report = asyncio.run(soak(url, server.pid, cases, arguments.seconds, arguments.factor))
            server.terminate()
            report["exit_status"] = server.wait(60)
        finally:
            server.kill()
    problems = problems_in(report)
    print(json.dumps({**report, "problems": problems}))
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
