"""The table of calls, and the transport that serves them."""

import asyncio
import time
from typing import Any

import grpc

from torchcrate.serving import logs
from torchcrate.serving.server.grpc import calls, health, inference
from torchcrate.serving.server.grpc.protocol import HEALTH, INFERENCE, Method
from torchcrate.serving.server.lifecycle import Transport
from torchcrate.serving.server.listener import grpc_port_error
from torchcrate.serving.server.service import Service

# These need no token, as over HTTP.
_HEALTH_CALLS = {
    (INFERENCE, "ServerLive"): health.server_live,
    (INFERENCE, "ServerReady"): health.server_ready,
    (INFERENCE, "ModelReady"): health.model_ready,
    (HEALTH, "Check"): health.check,
    (HEALTH, "Watch"): health.watch,
}
_GUARDED_CALLS = {
    (INFERENCE, "ServerMetadata"): inference.server_metadata,
    (INFERENCE, "ModelMetadata"): inference.model_metadata,
    (INFERENCE, "ModelConfig"): inference.model_config,
    (INFERENCE, "ModelInfer"): inference.model_infer,
}
_LARGEST_MESSAGE = 2**31 - 1
# gRPC does not show its connections. A client that has called this lately is taken to be there.
_RECENT_SECONDS = 5


class GrpcServer(Transport):
    """Make it on the event loop."""

    def __init__(self, service: Service, host: str, port: int, shared: bool) -> None:
        self.should_exit = False
        self._service = service
        self._recent_until = 0.0
        # Apart, so that a probe never waits for uploads.
        self._readers = {
            False: calls.Readers(service, 8, service.ledger.counts["readers"]),
            True: calls.Readers(service, 2, service.ledger.counts["probe_readers"]),
        }
        options = {
            "grpc.max_receive_message_length": min(service.config.max_body, _LARGEST_MESSAGE),
            "grpc.so_reuseport": int(shared),  # or two servers could share a port, and each answer some calls
            # A client that has frozen or vanished during a call is dropped, and its answer with it.
            "grpc.keepalive_time_ms": 1000 * service.config.upload_timeout,
            "grpc.http2.ping_timeout_ms": 2000 * service.config.upload_timeout,
            "grpc.keepalive_timeout_ms": 2000 * service.config.upload_timeout,
            "grpc.http2.max_pings_without_data": 0,
            "grpc.http2.bdp_probe": 0,  # it would widen the window
            "grpc.http2.lookahead_bytes": calls.WINDOW_BYTES,
        }
        handlers: dict[str, dict[str, Any]] = {INFERENCE: {}, HEALTH: {}}
        for (owner, name), endpoint in (_HEALTH_CALLS | _GUARDED_CALLS).items():
            handlers[owner][name] = self._handler(
                Method(owner, name), endpoint, (owner, name) in _HEALTH_CALLS
            )
        generic = [grpc.method_handlers_generic_handler(*item) for item in handlers.items()]
        self._server = grpc.aio.server(handlers=generic, options=list(options.items()))
        self._host, self._port = host, self._listen(host, port)

    async def serve_clients(self) -> None:
        await self._server.start()
        logs.event("listening for gRPC", host=self._host, port=self._port)
        while not self.should_exit:
            await asyncio.sleep(0.1)
        await self._server.stop(self._service.config.drain_timeout)

    def has_clients(self) -> bool:
        return time.monotonic() < self._recent_until

    def _listen(self, host: str, port: int) -> int:
        try:
            return int(
                self._server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
            )
        except RuntimeError as error:
            raise grpc_port_error(host, port) from error

    def _handler(self, method: Method, endpoint: calls.Endpoint, is_health: bool) -> Any:
        async def handle(_requests: object, context: Any) -> None:
            self._recent_until = time.monotonic() + _RECENT_SECONDS
            call = calls.Call(self._service, method, context, self._readers[is_health])
            await calls.handle(call, context, endpoint, is_health)

        # On the wire a single message is a stream of one. As a stream, a call can be refused before its
        # message is read, and its answer counts in the budget until it has been sent.
        return grpc.stream_stream_rpc_method_handler(handle)
