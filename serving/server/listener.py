"""The listening socket. It is bound before anything slow is imported."""

import os
import socket

from torchcrate.serving.errors import ConfigError


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        raise ConfigError(
            f"Cannot listen on {host} port {port}: {os.strerror(number) if number > 0 else error}. "
            "Choose another --port or --host (TORCHCRATE_PORT, TORCHCRATE_HOST)."
        ) from error


def grpc_port_error(host: str, port: int) -> ConfigError:
    return ConfigError(f"Cannot listen for gRPC on {host} port {port}. Choose another TORCHCRATE_GRPC_PORT.")


def url_of(host: str, port: int) -> str:
    """Where a client on this machine reaches the server."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
