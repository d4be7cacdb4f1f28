"""`push`, `inspect` and `save`."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from torchcrate.builder import ownership
from torchcrate.builder.cli import console, inspection_table, matrix, on_cluster, options
from torchcrate.builder.errors import InputError
from torchcrate.builder.image import save
from torchcrate.builder.progress import human_size
from torchcrate.builder.reference import parse_given
from torchcrate.builder.registry import inspection
from torchcrate.builder.registry.signing import Signer
from torchcrate.builder.settings import Settings
from torchcrate.builder.workflows import push, report
from torchcrate.builder.workflows.export import inputs_of


@options.command(*options.PUSH, on_cluster=True)
def push_command(variants: list[Settings], as_json: bool) -> None:
    """Build if needed, push the verified image, and print it by digest."""
    if len(variants) > 1:
        # These would fail every variant alike.
        push.registry_of(variants[0])
        Signer.of(variants[0].push.cosign_key)

    def push_one(settings: Settings) -> str:
        pushed = push.push_image(settings)
        image, transfer = pushed.image, pushed.transfer
        on_cluster.show(pushed.on_cluster)
        console.say(f"Pushed {image.reference.name} as {' and '.join(pushed.tags)}.", "green")
        if transfer:
            console.say(
                f"Layers: {transfer.uploaded} uploaded ({human_size(transfer.uploaded_bytes)}), "
                f"{transfer.mounted} mounted, {transfer.present} already there."
            )
        console.say(f"Next: {report.next_command('deploy', settings)}")
        details = {
            **push.details(settings, pushed),
            "tags": pushed.tags,
            "transfer": asdict(transfer) if transfer else None,
            "signed": pushed.signed,
        }
        console.result(str(pushed.reference), details, as_json)
        return str(pushed.reference)

    matrix.for_each(variants, push_one, as_json)


@options.command("push")
@click.argument("image")
@click.option(
    "--remote", is_flag=True, help="Ask the registry, even if the engine has an image of that name."
)
@click.option("--sbom", is_flag=True, help="Print the SBOM that was pushed with the image.")
def inspect_command(image: str, remote: bool, sbom: bool, variants: list[Settings], as_json: bool) -> None:
    """Show what IMAGE holds and how it was verified, without pulling it."""
    reference = parse_given(image)
    found = inspection.inspect(reference, variants[0].push, remote=remote or sbom)
    if not sbom:
        console.result(console.table(inspection_table.rows(found)), inspection_table.details(found), as_json)
    elif found.sbom:
        console.result(json.dumps(found.sbom, indent=1), found.sbom, as_json)
    else:
        raise InputError(f"{reference} has no SBOM.", "`torchcrate push` publishes one, unless REFERRERS=0.")


@options.command(*options.PUSH)
@click.option(
    "--archive",
    "-o",
    type=click.Path(path_type=Path),
    envvar=["TORCHCRATE_ARCHIVE", "ARCHIVE"],
    help="The file to write, or a folder for it.  [default: OUT_DIR/<stem>.tar]",
)
def save_command(archive: Path | None, variants: list[Settings], as_json: bool) -> None:
    """Build if needed, and write the verified image to an archive."""
    destination = archive.expanduser() if archive else variants[0].output.out_dir
    is_folder = archive is None or destination.is_dir()
    if len(variants) > 1 and not is_folder:
        raise InputError(
            f"{len(variants)} variants cannot share the file {archive}.",
            "Give a folder that exists, or none.",
        )
    save.check_destination(destination)
    if not is_folder:
        ownership.refuse_inputs([destination], inputs_of(variants[0]), "ARCHIVE")

    def save_one(settings: Settings) -> str:
        image, path = push.save_image(settings, destination, is_folder)
        console.say(
            f"Saved {image.reference} ({human_size(path.stat().st_size)}), "
            "for `docker load -i` or `kind load image-archive`.",
            "green",
        )
        console.result(str(path), {**report.details(settings, image.export, image), "archive": path}, as_json)
        return str(path)

    matrix.for_each(variants, save_one, as_json)
