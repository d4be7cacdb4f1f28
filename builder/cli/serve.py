"""`serve`: the server without a container. It imports none of the build's settings, to start sooner."""

from dataclasses import replace
from pathlib import Path

import click

from torchcrate.builder.cli import console
from torchcrate.builder.cli.address import address_options, bind
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.server.listener import url_of


@click.command("serve")
@click.argument("path", metavar="FOLDER", type=click.Path(path_type=Path), envvar="FOLDER")
@address_options
@click.option("--json", "as_json", is_flag=True, help="Print the result as a line of JSON.")
@click.option("--verbose", "-v", is_flag=True, help="Also log probes and scrapes.")
def serve_command(path: Path, host: str | None, port: str | None, as_json: bool, verbose: bool) -> None:
    """Serve an exported model folder, without a container.

    Prints the server's address once it is ready. TORCHCRATE_* variables set its token and limits.
    """
    from torchcrate.serving.main import serve

    folder = ModelFolder.open(path)
    if folder.info.requirements:
        from torchcrate.builder.image.wheels import user_packages

        user_packages.activate(folder.info)
    config, listener = bind(host, port)
    config = replace(
        config, device=config.device or "auto", log_level="debug" if verbose else config.log_level
    )
    url = url_of(*listener.getsockname()[:2])
    details = {"artifact": folder.model_file.absolute(), "method": folder.info.method, "url": url}
    serve(
        folder, config, listener, lambda device: console.result(url, {**details, "device": device}, as_json)
    )
