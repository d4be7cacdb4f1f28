"""doctor, clean and completion."""

from dataclasses import asdict

import click

from torchcrate.builder.cli import console
from torchcrate.builder.cli.options import command, single
from torchcrate.builder.errors import StepError
from torchcrate.builder.progress import human_size, warn
from torchcrate.builder.settings import Settings


@command("image")
def doctor_command(variants: list[Settings], as_json: bool) -> None:
    """Check the engine, the GPU and its driver, and the disk."""
    from torchcrate.builder.cli.doctor import examine

    findings = list(examine(single(variants).image))
    rows: list[tuple[str, str, str]] = []
    for finding in findings:
        rows.append((finding.check, finding.status, finding.detail))
        if finding.remedy:
            rows.append(("", "", finding.remedy))
    console.result(console.table(rows), {"checks": [asdict(finding) for finding in findings]}, as_json)
    if failed := [finding.check for finding in findings if finding.status == "failed"]:
        raise StepError(f"This machine is not ready: see {', '.join(failed)} above.")


@command()
@click.option("--dry-run", is_flag=True, help="Only show what would be freed.")
@click.option("--all", "everything", is_flag=True, help="Also remove tagged images and the base.")
def clean_command(dry_run: bool, everything: bool, as_json: bool) -> None:
    """Show and free the caches, untagged images and containers that torchcrate made."""
    from torchcrate.builder.cli.clean import survey
    from torchcrate.builder.image.engine.docker_api import connect_if_running

    if (engine := connect_if_running()) is None:
        warn("No engine answers, so only the cache is shown.")
    told, rows = [], [("KIND", "NAME", "SIZE", "ACTION")]
    for item in survey(engine):
        if item.in_use and not (everything and engine):
            action = "kept (--all removes it)"
        elif dry_run:
            action = "would be freed"
        else:
            try:
                item.remove()
                action = "freed"
            except StepError as error:
                action = f"kept ({error.problem})"
        told.append({"kind": item.kind, "name": item.name, "size": item.size, "action": action})
        rows.append((item.kind, item.name, human_size(item.size), action))
    console.result(console.table(rows), {"items": told}, as_json)
    if any(kind == "image" for kind, *_ in rows):
        console.say("Images share layers, so their sizes overlap.")


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion_command(context: click.Context, shell: str) -> None:
    """Print a script for tab completion: eval "$(torchcrate completion bash)"."""
    from click.shell_completion import shell_complete

    shell_complete(context.find_root().command, {}, "torchcrate", "_TORCHCRATE_COMPLETE", f"{shell}_source")
