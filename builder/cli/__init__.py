"""The `torchcrate` command: the only code that prints or exits."""

import importlib
import signal
import sys

import click
from click.shell_completion import shell_complete

from torchcrate import __version__
from torchcrate.builder.cli import console
from torchcrate.builder.errors import TorchcrateError

# A command `name` is the function `name_command` in its module, imported only when it is asked for.
_COMMANDS = {
    "build": ("export", "render", "image", "smoke", "lock"),
    "predict": ("predict",),
    "serve": ("serve",),
    "run": ("run",),
    "push": ("push", "inspect", "save"),
    "deploy": ("manifests", "deploy", "undeploy"),
    "compare": ("compare",),
    "measure": ("bench", "tune"),
    "doctor": ("doctor",),
    "clean": ("clean",),
}
_MODULES = {name: module for module, names in _COMMANDS.items() for name in names}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_MODULES, *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return self.commands.get(cmd_name)
        module = importlib.import_module(f"{__name__}.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__)
def cli() -> None:
    """Turn a PyTorch vision model into a verified CUDA image, ready for Kubernetes."""


@cli.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a script for tab completion: eval "$(torchcrate completion bash)"."""
    shell_complete(cli, {}, "torchcrate", "_TORCHCRATE_COMPLETE", f"{shell}_source")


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
