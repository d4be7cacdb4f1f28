"""Finds a process that is frozen. One whose native code keeps the interpreter's lock cannot time itself."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable

from torchcrate.serving.server.service import Service

# So that a process which can still time itself does so first.
_MARGIN_SECONDS = 3


async def frozen(service: Service, others: Iterable[int]) -> AsyncIterator[int]:
    """Beat once a second, and give the number of each other process that has begun to beat and has stopped.

    Time is counted in beats, so that pausing the whole server is no fault.
    """
    beats = service.ledger.counts["beats"]
    seen = dict.fromkeys(others, 0)
    missed: Counter[int] = Counter()
    while True:
        beats.add(1)
        for number, before in seen.items():
            seen[number] = now = beats.parts[number]
            missed[number] = missed[number] + 1 if now == before > 0 else 0
            if missed[number] == service.config.inference_timeout + _MARGIN_SECONDS:
                yield number
        await asyncio.sleep(1)


def silence(service: Service) -> str:
    return f"was frozen for {service.config.inference_timeout} s (TORCHCRATE_INFERENCE_TIMEOUT)"
