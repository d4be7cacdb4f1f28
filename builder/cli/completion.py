"""`completion`: tab completion for a shell."""

import click
from click.shell_completion import shell_complete


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion_command(context: click.Context, shell: str) -> None:
    """Print a script for tab completion: eval "$(torchcrate completion bash)"."""
    shell_complete(context.find_root().command, {}, "torchcrate", "_TORCHCRATE_COMPLETE", f"{shell}_source")
