"""`run`: the image's server in a container on this machine."""

import os
import signal

from torchcrate.builder.cli import console
from torchcrate.builder.cli.address import address_options, bind
from torchcrate.builder.cli.options import IMAGE, command, single
from torchcrate.builder.image import local_server
from torchcrate.builder.settings import Settings
from torchcrate.builder.workflows import report
from torchcrate.builder.workflows.image import make_image
from torchcrate.serving.server.listener import url_of


@command(*IMAGE)
@address_options
def run_command(variants: list[Settings], host: str | None, port: str | None, as_json: bool) -> None:
    """Build the image and run its server in a container, until Ctrl-C.

    Prints the server's address once it is ready. TORCHCRATE_* variables set its token and limits.
    """
    settings = single(variants)
    local_server.remove_leftovers()
    _, listener = bind(host, port)
    with listener:  # keeps the port through the build
        address = listener.getsockname()[:2]
        image = make_image(settings)
    url = url_of(*address)
    with local_server.server_of(image, address, os.environ, settings.image.require_gpu) as server:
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
