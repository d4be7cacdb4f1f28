"""export, render, image, smoke and lock."""

from dataclasses import asdict
from pathlib import Path

import click

from torchcrate.builder.cli import console, on_cluster, summary
from torchcrate.builder.cli.matrix import for_each
from torchcrate.builder.cli.options import EXPORT, IMAGE, command, single
from torchcrate.builder.image.smoke import require_passed
from torchcrate.builder.settings import Settings
from torchcrate.builder.workflows import report
from torchcrate.builder.workflows.export import publish_export
from torchcrate.builder.workflows.image import check_image, make_image, render_dockerfile
from torchcrate.builder.workflows.lock import lock


@command(*EXPORT)
def export_command(variants: list[Settings], as_json: bool) -> None:
    """Save and verify the model file, and print its path."""

    def export(settings: Settings) -> str:
        exported = publish_export(settings)
        details = report.details(settings, exported)
        console.say(f"\n{console.table(summary.export_summary(settings, exported))}\n")
        console.result(details["artifact"], details, as_json)
        return str(details["artifact"])

    for_each(variants, export, as_json)


@command(*IMAGE)
@click.option(
    "--context",
    type=click.Path(path_type=Path),
    envvar="TORCHCRATE_BUILD_CONTEXT",
    help="Also write a complete build context to this folder.",
)
def render_command(variants: list[Settings], context: Path | None, as_json: bool) -> None:
    """Print the Dockerfile. Needs no engine."""
    settings = single(variants)
    exported, text = render_dockerfile(settings, context)
    details = {**report.details(settings, exported), "dockerfile": text, "context": context}
    console.result(text.rstrip("\n"), details, as_json)


@command(*IMAGE)
def image_command(variants: list[Settings], as_json: bool) -> None:
    """Build the image, test it in a container, and print its name."""

    def build(settings: Settings) -> str:
        image = make_image(settings)
        console.say(f"\n{console.table(summary.image_summary(settings, image))}\n")
        console.result(str(image.reference), report.details(settings, image.export, image), as_json)
        return str(image.reference)

    for_each(variants, build, as_json)


@command("image", only=["require_gpu"], on_cluster=True)
@click.argument("image", required=False)
def smoke_command(variants: list[Settings], image: str | None, as_json: bool) -> None:
    """Run the self-check of an existing IMAGE in a container.

    With --on-cluster it runs in the cluster, and MODEL and REGISTRY may take the place of IMAGE.
    """
    if variants[0].check.on_cluster:
        _smoke_on_cluster(variants, image.strip() if image else variants[0].deploy.image, as_json)
        return
    if image is None:
        raise click.UsageError("Missing argument 'IMAGE'.")
    facts, verdict = check_image(image.strip(), single(variants).image.require_gpu)
    console.say(f"\n{console.table(summary.smoke_rows(verdict))}\n")
    details = {
        "artifact": f"/model/{facts.file}",
        "method": facts.method,
        "image": image,
        "smoke": asdict(verdict),
    }
    console.result(f"passed on {verdict.device}" if verdict.passed else "failed", details, as_json)
    require_passed(verdict)


def _smoke_on_cluster(variants: list[Settings], image: str | None, as_json: bool) -> None:
    # Not at the top: a cached `export` or `image` would wait for the registry's and the cluster's code.
    from torchcrate.builder.workflows.smoke import check_on_cluster

    def check(settings: Settings) -> str:
        details = check_on_cluster(settings, image)
        on_cluster.show(proof := details["on_cluster"])
        console.say(f"The image is {details['reference']}. No tag was moved.")
        console.result(f"passed on {proof['device']}", details, as_json)
        return f"{details['reference']} on {on_cluster.describe_device(proof)}"

    for_each(variants[:1] if image else variants, check, as_json)


@command(*IMAGE)
def lock_command(variants: list[Settings], as_json: bool) -> None:
    """Pin the base, the wheels and the weights' revision in a file to commit."""
    path = variants[0].output.lock_file
    console.result(str(path), {"lock_file": path, **asdict(lock(variants))}, as_json)
