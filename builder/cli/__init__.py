"""The `torchcrate` command: the only code that prints or exits."""

import importlib
import signal
import sys

import click

from torchcrate import __version__
from torchcrate.builder.cli import console
from torchcrate.builder.errors import TorchcrateError

# A command `name` is the function `name_command` in its module, imported only when it is asked for.
_MODULES = {
    "export": "build",
    "render": "build",
    "image": "build",
    "smoke": "build",
    "lock": "build",
    "predict": "predict",
    "serve": "serve",
    "run": "run",
    "push": "push",
    "inspect": "push",
    "save": "push",
    "manifests": "deploy",
    "deploy": "deploy",
    "undeploy": "deploy",
    "compare": "compare",
    "bench": "measure",
    "tune": "measure",
    "doctor": "doctor",
    "clean": "clean",
    "completion": "completion",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"{__name__}.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__)
def cli() -> None:
    """Turn a PyTorch vision model into a verified CUDA image, ready for Kubernetes."""


def main() -> None:
    # A cancelled CI job then cleans up as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = cli.main(prog_name="torchcrate", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except click.Abort:
        console.say("Interrupted.")
        status = 130
    except Exception as error:
        failure = console.expected(error)
        if not isinstance(failure, TorchcrateError):
            raise
        console.error(failure)
        status = failure.exit_status
    sys.exit(status)
