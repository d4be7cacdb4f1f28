"""Where `serve` and `run` listen."""

import os
import socket
from collections.abc import Callable
from typing import Any

import click

from torchcrate.builder.errors import InputError
from torchcrate.serving.errors import ConfigError
from torchcrate.serving.server.config import Config
from torchcrate.serving.server.listener import listen


def address_options(function: Callable[..., Any]) -> Callable[..., Any]:
    port = click.option("--port", metavar="N", help="Or PORT; 0 takes a free one.  [default: 8080]")
    host = click.option("--host", metavar="ADDRESS", help="Where to listen.  [default: 127.0.0.1]")
    return port(host(function))


def bind(host: str | None, port: str | None) -> tuple[Config, socket.socket]:
    """A taken port or a bad variable is found here, before any slow work."""

    def first(flag: str | None, *names: str) -> str:
        values = [flag or "", *(os.environ.get(name, "") for name in names)]
        return next((value for value in values if value.strip()), "")

    # zsh and conda export HOST, so it counts only as an argument of make.
    bare_host = ["HOST"] if "HOST" in os.environ.get("TORCHCRATE_MAKE_ARGUMENTS", "").split() else []
    address = {
        "TORCHCRATE_HOST": first(host, "TORCHCRATE_HOST", *bare_host) or "127.0.0.1",
        "TORCHCRATE_PORT": first(port, "TORCHCRATE_PORT", "PORT"),
    }
    try:
        config = Config.read({**os.environ, **address})
        return config, listen(config.host, config.port)
    except ConfigError as error:
        raise InputError(str(error).replace("TORCHCRATE_PORT=", "PORT=")) from error
