"""The calls that probes make: the inference protocol's own, and gRPC's standard health service."""

import asyncio

from torchcrate.serving.errors import RequestError
from torchcrate.serving.server.grpc.calls import Call
from torchcrate.serving.server.grpc.protocol import INFERENCE

# The empty name stands for the whole server.
_SERVICES = ("", INFERENCE)
_WATCH_SECONDS = 0.1


async def server_live(call: Call) -> None:
    await call.reply({"live": not call.service.fault})


async def server_ready(call: Call) -> None:
    await call.reply({"ready": call.service.status == "ready"})


async def model_ready(call: Call) -> None:
    request = await call.request()
    call.service.check_model(request.name, request.version or "1")
    await server_ready(call)


async def check(call: Call) -> None:
    if (name := (await call.request()).service) not in _SERVICES:
        raise RequestError(404, f"Ask about the service {INFERENCE!r}, or about '' for the server.")
    await call.reply({"status": _status(call, name)})


async def watch(call: Call) -> None:
    """Ends when the server stops, which would otherwise wait for the client."""
    name, told = (await call.request()).service[:100], None
    while True:
        stopping = call.service.draining
        if (status := _status(call, name)) != told:
            await call.reply({"status": (told := status)})
        if stopping:
            return
        await asyncio.sleep(_WATCH_SECONDS)


def _status(call: Call, name: str) -> str:
    if name not in _SERVICES:
        return "SERVICE_UNKNOWN"
    return "SERVING" if call.service.status == "ready" else "NOT_SERVING"
