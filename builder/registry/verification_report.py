"""The published record of how an image was checked."""

from dataclasses import asdict
from typing import Any

from torchcrate import __version__
from torchcrate.builder.export import quantise
from torchcrate.builder.image.types import Image

MEDIA_TYPE = "application/vnd.torchcrate.verification.v1+json"

# The rest of the export's report may hold timings, and paths on the builder's machine.
_EXPORT_FIELDS = ("device", "error", "tolerance", "prediction")
# Nor are the names of the cluster and its node for all who can pull the image.
_CLUSTER_FIELDS = (
    "passed",
    "device",
    "device_name",
    "gpu_exercised",
    "driver",
    "batch_sizes",
    "speed_ups",
    "error",
)
_ACCURACY_FIELDS = ("metric", "accuracy", "correct", "total", "minimum")
_INT8_FIELDS = ("runtime", "agreement", "minimum", "agreeing", "held_out", "layers", "left_in_fp32")


def report(image: Image, digest: str, on_cluster: dict[str, Any] | None = None) -> dict[str, Any]:
    info, checks = image.export.folder.info, image.export.report
    accuracy, int8 = checks.get("accuracy"), checks.get(quantise.PRECISION)
    fields = (*_ACCURACY_FIELDS, *(["postprocess"] if accuracy and "postprocess" in accuracy else []))
    return {
        "torchcrate": __version__,
        "image": digest,
        "artifact": info.file,
        "method": info.method,
        "weights": asdict(info.weights),
        "provenance": info.provenance,
        "library": info.library,
        "export": {name: checks.get(name) for name in _EXPORT_FIELDS},
        # Beside this, `export` and `library` are about the fp32 file, which the image does not hold.
        **({quantise.PRECISION: {name: int8[name] for name in _INT8_FIELDS}} if int8 else {}),
        "accuracy": {name: accuracy.get(name) for name in fields} if accuracy else None,
        "smoke": asdict(image.smoke),
        **({"on_cluster": {name: on_cluster[name] for name in _CLUSTER_FIELDS}} if on_cluster else {}),
    }


def edition(document: dict[str, Any]) -> str:
    """A later push adds a report only if it checked something else: on a GPU, say."""
    checked = str(document["smoke"]["device"]) + ("+accuracy" if document["accuracy"] else "")
    if proof := document.get("on_cluster"):
        checked += f"+cluster {proof['device_name']} {proof['driver']}".rstrip()
    return checked


def strength(document: dict[str, Any]) -> tuple[bool, bool, bool]:
    proof = document.get("on_cluster") or {}
    on_gpu = "cuda" in (document["smoke"]["device"], proof.get("device"))
    return on_gpu, bool(document.get("accuracy")), bool(proof)
