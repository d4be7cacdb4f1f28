"""The tables that end an export, a build and a smoke test."""

from torchcrate.builder.cli.provenance import describe_provenance, which_file
from torchcrate.builder.export import out_dir, quantise
from torchcrate.builder.export.accuracy import describe as describe_accuracy
from torchcrate.builder.export.types import Export
from torchcrate.builder.image import metadata
from torchcrate.builder.image.types import Image, SmokeResult
from torchcrate.builder.progress import human_size
from torchcrate.builder.settings import Settings
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.workflows.report import next_command
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.tasks.summary import describe as describe_prediction

Rows = list[tuple[str, str]]
_NOT_CHECKED = "the answers are NOT checked: set the recipe that training used, or measure them with VALIDATE"


def describe_recipe(recipe: Recipe) -> str:
    scale = f"{'resize' if recipe.fit == 'crop' else recipe.fit} {size_text(recipe.resize)}"
    crop = f", crop {size_text(recipe.size)}" if recipe.fit == "crop" or recipe.resize != recipe.size else ""
    unusual = {
        recipe.channels: recipe.channels != "rgb",
        f"pixels to {recipe.pixel_scale}": recipe.pixel_scale != 1,
        f"resized by {recipe.resizer}": recipe.resizer != "pillow",
        f"white at {recipe.white_level or 0:g}": recipe.white_level is not None,
    }
    return ", ".join([f"{scale}{crop}", recipe.interpolation, *filter(unusual.get, unusual)])


def smoke_rows(result: SmokeResult) -> Rows:
    if not result.passed:
        return [("smoke test", "FAILED")]
    libraries = f", {result.libraries} CUDA libraries resolve" if result.libraries else ""
    error = f"relative error {result.error:.1e} (limit {result.tolerance:.0e})"
    no_gpu = f"; NO GPU was exercised: {result.no_gpu_reason}" if result.no_gpu_reason else ""
    return [
        ("sample", describe_prediction(result.prediction)),
        ("smoke test", f"passed: {result.runs} runs, {error}{libraries}"),
        ("device", f"{result.device_name or result.device}{no_gpu}"),
        *([("speed-ups", result.speed_ups.replace(",", ", "))] if result.speed_ups else []),
    ]


def _model_rows(settings: Settings, export: Export) -> Rows:
    info, checks = export.folder.info, export.report
    licence = f" ({info.weights.licence})" if info.weights.licence else ""
    path = out_dir.artifact_path(settings.output.out_dir, export)
    int8 = checks.get(quantise.PRECISION)
    which = which_file(bool(int8))
    error = f"relative error {checks['error']:.1e} against eager"
    rows = [
        ("model", f"{path} ({info.method}, {info.precision})"),
        ("weights", info.weights.source + licence),
        ("recipe", describe_recipe(info.recipe)),
        ("export", f"{which}verified on {checks['device']}: {error}"),
        ("proof", which + describe_provenance(info.provenance, info.library)),
    ]
    if int8:
        rows += [("" if at else "int8", line) for at, line in enumerate(quantise.describe(int8))]
    if accuracy := checks.get("accuracy"):
        rows.append(("accuracy", describe_accuracy(accuracy)))
    elif (info.provenance or {}).get("recipe") == "assumed":
        rows.append(("", _NOT_CHECKED))
    return rows


def export_summary(settings: Settings, export: Export) -> Rows:
    sample = ("sample", describe_prediction(export.report["prediction"]))
    return [*_model_rows(settings, export), sample, ("next", next_command("image", settings))]


def image_summary(settings: Settings, image: Image) -> Rows:
    rows = [
        ("image", f"{image.reference} ({human_size(image.size)}, {image.id[7:19]})"),
        ("base", f"{image.base.name} ({image.base.origin})"),
        *_model_rows(settings, image.export),
        *smoke_rows(image.smoke),
    ]
    if driver := image.labels.get(metadata.DRIVER_LABEL):
        gpus = f"; {image.labels[metadata.GPUS_LABEL]}" if metadata.GPUS_LABEL in image.labels else ""
        rows.append(
            ("needs", f"NVIDIA driver {driver} or newer (CUDA {image.labels[metadata.CUDA_LABEL]}){gpus}")
        )
    registry = {} if settings.image.registry else {"registry": "registry.example.com/team"}
    return [*rows, ("next", next_command("run", settings)), ("", next_command("push", settings, **registry))]
