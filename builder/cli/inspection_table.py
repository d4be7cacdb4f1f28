"""An inspected image as a table's rows, or as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from torchcrate.builder.cli.on_cluster import describe_device
from torchcrate.builder.cli.provenance import describe_provenance, which_file
from torchcrate.builder.cli.summary import describe_recipe
from torchcrate.builder.errors import InputError
from torchcrate.builder.export import quantise
from torchcrate.builder.export.accuracy import describe as describe_accuracy
from torchcrate.builder.image import metadata
from torchcrate.builder.image.metadata import ModelFacts
from torchcrate.builder.progress import human_size
from torchcrate.builder.registry.failures import printable
from torchcrate.builder.registry.inspection import Inspection
from torchcrate.builder.registry.oci import MALFORMED
from torchcrate.builder.settings.fields import size_text

_Line = tuple[str, str]


def details(found: Inspection) -> dict[str, Any]:
    model = ModelFacts.from_labels(found.labels, found.image)
    return {
        **asdict(found),
        "artifact": model.file,
        "method": model.method,
        "model": asdict(model),
        **metadata.cuda_details(found.labels),
        "sbom": {"components": len(found.sbom.get("components") or [])} if found.sbom else None,
    }


def rows(found: Inspection) -> list[_Line]:
    model = ModelFacts.from_labels(found.labels, found.image)
    try:
        made = [*_image(found), *_model(model), *_runtime(found, model), *_checks(found)]
    except MALFORMED as error:
        raise InputError(
            f"The labels or reports of {found.image} are damaged ({error}).", "Build and push it again."
        ) from error
    # Whoever pushed the image wrote these words.
    return [(name, printable(value)) for name, value in made]


def _image(found: Inspection) -> Iterator[_Line]:
    yield "Image", f"{found.image} ({found.location})"
    if found.digest:
        yield "Digest", found.digest
    yield "ID", found.id
    compressed = " compressed" if found.digest else ""
    yield "Size", f"{human_size(found.size)}{compressed} in {found.layers} layers, {found.platform}"


def _model(model: ModelFacts) -> Iterator[_Line]:
    recipe, weights = model.recipe, model.weights
    classes = f", {model.classes} classes" if model.classes else ""
    yield "Model", f"{model.name}: {model.task}{classes}"
    size = human_size(model.file_size)
    yield "File", f"{model.file}, {size}, {model.format} ({model.method}), {model.precision}"
    yield "Weights", f"{weights.source}, sha256 {weights.sha256[:12]}, licence {weights.licence or 'unknown'}"
    yield "Input", f"{size_text(recipe.size)} pixels, batches of up to {model.batch_size}"
    mean, std = (",".join(f"{value:g}" for value in values) for values in (recipe.mean, recipe.std))
    yield "Recipe", f"{describe_recipe(recipe)}, mean {mean}, std {std}"
    which = which_file(model.precision == quantise.PRECISION)
    yield "Proof", which + describe_provenance(model.provenance, model.library)


def _runtime(found: Inspection, model: ModelFacts) -> Iterator[_Line]:
    yield "Exported with", ", ".join(f"{name} {version}" for name, version in model.versions.items())
    yield "Device", model.device
    cuda = metadata.cuda_details(found.labels).values()
    for name, value in zip(("CUDA", "Minimum driver", "GPU generations"), cuda, strict=True):
        if value:
            yield name, value
    base = [found.labels.get(label) for label in ("org.opencontainers.image.base.name", metadata.BASE_LABEL)]
    if any(base):
        yield "Base", ", ".join(filter(None, base))


def _margin(error: float | None, tolerance: float | None) -> str:
    return "" if error is None or tolerance is None else f", error {error:.2g} (limit {tolerance:.2g})"


def _checks(found: Inspection) -> Iterator[_Line]:
    report = found.verification or {}
    int8 = report.get(quantise.PRECISION)
    if export := report.get("export"):
        margin = _margin(export["error"], export["tolerance"])
        yield "Export check", f"{which_file(bool(int8))}matches the eager model on {export['device']}{margin}"
    if int8:
        yield "int8", quantise.describe_agreement(int8)
    if accuracy := report.get("accuracy"):
        least = "" if accuracy["minimum"] is None else f", at least {accuracy['minimum']:.1%} required"
        yield "Accuracy", describe_accuracy(accuracy) + least
    if smoke := found.smoke:
        device = f"{smoke.device} ({smoke.device_name})" if smoke.device_name else smoke.device
        verdict = "passed" if smoke.passed else "FAILED"
        yield "Smoke test", f"{verdict} on {device}{_margin(smoke.error, smoke.tolerance)}"
        if smoke.reason or smoke.no_gpu_reason:
            yield "", smoke.reason or f"not run on a GPU: {smoke.no_gpu_reason}"
    else:
        where = "in the registry" if found.digest else "on this machine"
        yield "Smoke test", f"no record {where}; `torchcrate smoke` runs it"
    if proof := report.get("on_cluster"):
        yield "On a cluster", f"passed on {describe_device(proof)}"
    if found.digest:
        yield "SBOM", f"CycloneDX, {len(found.sbom['components'])} components" if found.sbom else "none"
        yield "Signature", "present; `cosign verify` checks it against a key" if found.signed else "none"
