"""Takes connections from a socket that several workers share, so that each has about as many.

Left to the kernel, one worker may get all of a load balancer's few connections, and keep them for hours.
"""

import asyncio
import select
import socket
import time
from collections.abc import Callable

from torchcrate.serving import logs
from torchcrate.serving.server.ledger import Count

# How long connections are left for a worker that has fewer, before it is taken to be stuck.
_PATIENCE_SECONDS = 0.02
_POLL_SECONDS = 0.1


async def accept_evenly(
    listener: socket.socket,
    protocol: Callable[[], asyncio.Protocol],
    connections: Count,
    should_stop: Callable[[], bool],
) -> None:
    """`protocol` keeps `connections` up to date.

    Do not cancel it: uvloop would close a connection without telling its protocol, which would never end.
    """
    backlog = select.poll()
    backlog.register(listener, select.POLLIN)
    listener.setblocking(False)
    connections.add(1)  # tells a worker without clients from one that does not accept
    while not should_stop():
        await _readable(listener)
        patient_until = time.monotonic() + _PATIENCE_SECONDS
        while backlog.poll(0) and not should_stop():
            own = connections.parts[connections.own]
            if any(0 < part < own for part in connections.parts) and time.monotonic() < patient_until:
                await asyncio.sleep(0.001)
            else:
                await _accept(listener, protocol)
    connections.add(-1)


async def _readable(listener: socket.socket) -> None:
    """Or after a short while."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, readable.set)
    timer = loop.call_later(_POLL_SECONDS, readable.set)
    try:
        await readable.wait()
    finally:
        timer.cancel()
        loop.remove_reader(listener)


async def _accept(listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
    try:
        await asyncio.get_running_loop().connect_accepted_socket(protocol, listener.accept()[0])
    except (BlockingIOError, ConnectionError):
        pass  # another worker was first, or the client has left
    except OSError as error:
        logs.seldom("cannot accept connections", reason=str(error))
        await asyncio.sleep(0.1)
