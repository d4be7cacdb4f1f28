"""The protocols that a process serves."""

import socket

from torchcrate.serving.errors import ConfigError
from torchcrate.serving.server.http.uvicorn_server import HttpServer
from torchcrate.serving.server.lifecycle import Transport
from torchcrate.serving.server.service import Service


def transports_of(service: Service, listener: socket.socket, shared: bool = False) -> list[Transport]:
    """With `shared`, other processes serve the same ports. Call it on the event loop."""
    http = HttpServer(service, listener, shared)
    if (port := service.config.grpc_port) is None:
        return [http]
    try:
        from torchcrate.serving.server.grpc.server import GrpcServer
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"TORCHCRATE_GRPC_PORT is set, and gRPC's packages are missing ({error}). If a lock file "
            "left them out of this image, run `torchcrate lock --refresh` and build it again."
        ) from error
    return [http, GrpcServer(service, listener.getsockname()[0], port, shared)]
