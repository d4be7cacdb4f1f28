"""A worker process. Its argument is the descriptor of its link to the model's process."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NoReturn

import uvloop

from torchcrate.serving import logs
from torchcrate.serving.errors import ServingError, last_line
from torchcrate.serving.server.transports import transports_of
from torchcrate.serving.server.workers import heartbeat
from torchcrate.serving.server.workers.link import Link, Message
from torchcrate.serving.server.workers.service import Start, WorkerService

# A signal to the whole process group reaches the model's process within this time.
_SIGNAL_SECONDS = 1


def main() -> None:
    link = Link(socket.socket(fileno=int(sys.argv[1])))
    messages = link.messages()
    _, start = next(messages, None) or _exit(0)
    for descriptor in (int(sys.argv[1]), start.listener, start.ledger, start.arena):
        os.set_inheritable(descriptor, False)  # a hook may start programs, which may outlive this one
    logs.configure(start.config.log_level, start.config.log_format)
    uvloop.run(_serve(start, link, messages))


async def _serve(start: Start, link: Link, messages: Iterator[Message]) -> None:
    loop, service = asyncio.get_running_loop(), WorkerService(start, link)
    stop = asyncio.Event()
    handlers: dict[str, Callable[..., object]] = {
        "answered": service.answered,
        "use": service.predictor.use,
        "exit": lambda: loop.call_soon_threadsafe(stop.set),
    }
    threading.Thread(target=_obey, args=[messages, handlers], name="link", daemon=True).start()

    def retire() -> None:
        if not service.draining:
            stop.set()

    # The model's process leads a drain. A worker that alone is told to end does so, and is replaced.
    loop.add_signal_handler(signal.SIGTERM, loop.call_later, _SIGNAL_SECONDS, retire)
    loop.add_signal_handler(signal.SIGINT, lambda: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM, signal.SIGINT])
    try:
        transports = transports_of(service, socket.socket(fileno=start.listener), shared=True)
        async with asyncio.TaskGroup() as group:
            serving = [group.create_task(transport.serve_clients()) for transport in transports]
            helpers = [*map(group.create_task, (service.watch(), _warm_and_watch(service, start, link)))]
            await stop.wait()
            for transport in transports:
                transport.should_exit = True
            await asyncio.wait(serving)
            for task in helpers:
                task.cancel()
        reason = "A worker was told to stop."
    except Exception as error:
        if not isinstance(error, ServingError):
            logs.event("worker failed", logging.ERROR, error, worker=start.number)
        reason = str(error) if isinstance(error, ServingError) else last_line(error)
    _flush()
    link.send("ended", reason)
    await loop.create_future()  # the model's process ends this one, once it has read all of its messages


async def _warm_and_watch(service: WorkerService, start: Start, link: Link) -> None:
    """Import the decoder and the hooks before the first request. The start-up check reports their faults."""
    with suppress(Exception):
        await asyncio.to_thread(service.predictor.preprocess, start.folder.sample_file.read_bytes())
    gc.freeze()
    link.send("started")
    async for _ in heartbeat.frozen(service, [0]):
        service.ledger.fault.set_first("model hung")
        logs.event("model hung", logging.ERROR, reason=f"The model's process {heartbeat.silence(service)}.")


def _obey(messages: Iterator[Message], handlers: dict[str, Callable[..., object]]) -> None:
    status = 1
    try:
        for name, *arguments in messages:
            handlers[name](*arguments)
            del arguments  # or a row would stay until the next message
        status = 0
    except Exception as error:
        logs.event("worker failed", logging.ERROR, error)
    finally:
        _exit(status)


def _exit(status: int) -> NoReturn:
    """Without waiting for threads, one of which may be inside a hook."""
    _flush()
    os._exit(status)


def _flush() -> None:
    """What hooks have printed."""
    with suppress(OSError):
        sys.stdout.flush()


if __name__ == "__main__":
    main()
