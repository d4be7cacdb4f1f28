"""`serve` and `run`: the server on this machine, without a container and in one."""

import os
import signal
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from torchcrate.builder.cli import console
from torchcrate.builder.cli.options import IMAGE, command, single
from torchcrate.builder.errors import InputError
from torchcrate.builder.settings import Settings
from torchcrate.serving.errors import ConfigError

if TYPE_CHECKING:
    import socket

    from torchcrate.serving.config import Config


def _address_options(function: Callable[..., Any]) -> Callable[..., Any]:
    port = click.option("--port", metavar="N", help="Or PORT; 0 takes a free one.  [default: 8080]")
    host = click.option("--host", metavar="ADDRESS", help="Where to listen.  [default: 127.0.0.1]")
    return port(host(function))


def _listen(host: str | None, port: str | None) -> tuple["Config", "socket.socket"]:
    """A taken port or a bad variable is found here, before any slow work."""
    from torchcrate.serving.config import Config
    from torchcrate.serving.listener import listen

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


@click.command("serve")
@click.argument("path", metavar="FOLDER", type=click.Path(path_type=Path), envvar="FOLDER")
@_address_options
@click.option("--json", "as_json", is_flag=True, help="Print the result as a line of JSON.")
@click.option("--verbose", "-v", is_flag=True, help="Also log probes and scrapes.")
def serve_command(path: Path, host: str | None, port: str | None, as_json: bool, verbose: bool) -> None:
    """Serve an exported model folder, without a container.

    Prints the server's address once it is ready. TORCHCRATE_* variables set its token and limits.
    """
    from torchcrate.serving.folder import ModelFolder
    from torchcrate.serving.listener import url_of
    from torchcrate.serving.main import serve

    folder = ModelFolder.open(path)
    config, listener = _listen(host, port)
    config = replace(
        config, device=config.device or "auto", log_level="debug" if verbose else config.log_level
    )
    url = url_of(*listener.getsockname()[:2])
    details = {"artifact": folder.model_file.absolute(), "method": folder.info.method, "url": url}
    serve(
        folder, config, listener, lambda device: console.result(url, {**details, "device": device}, as_json)
    )


@command(*IMAGE)
@_address_options
def run_command(variants: list[Settings], host: str | None, port: str | None, as_json: bool) -> None:
    """Build the image and run its server in a container, until Ctrl-C.

    Prints the server's address once it is ready. TORCHCRATE_* variables set its token and limits.
    """
    from torchcrate.builder import pipeline, report
    from torchcrate.builder.image import run
    from torchcrate.serving.listener import url_of

    settings = single(variants)
    run.remove_leftovers()
    _, listener = _listen(host, port)
    with listener:  # keeps the port through the build
        address = listener.getsockname()[:2]
        image = pipeline.image(settings)
    url = url_of(*address)
    with run.server_of(image, address, os.environ, settings.image.require_gpu) as server:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: server.stop())
        for line in server.logs():
            console.say(line.text)
            if line.entry.get("event") == "ready":
                console.say(
                    f"Serving {image.reference} on {line.entry['device_name']}. Ctrl-C stops it.", "bold"
                )
                details = report.details(settings, image.export, image)
                console.result(url, {**details, "url": url, "device": line.entry["device"]}, as_json)
