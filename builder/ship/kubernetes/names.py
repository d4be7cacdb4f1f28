"""What the objects are called, and the labels that mark them as ours."""

import hashlib
import re

from torchcrate.builder.model.sources import zoo

# On pods: tells one version's from another's.
REVISION_LABEL = "torchcrate.dev/revision"
INFERENCE_SERVICES = "inferenceservices.serving.kserve.io"

# A Service's name has at most 63 characters, and KServe appends `-predictor`.
_MAX_LENGTH = 53
_RESERVED = {"kubernetes", *(name.replace("_", "-") for name in zoo.MODELS if "_" in name)}


def object_name(model_name: str) -> str:
    """A valid name for every kind. Names that differ by more than case stay distinct.

    A valid name stays as it is, and torchvision's `vit_b_16` is `vit-b-16`. Any other gets a hash.
    """
    lowered = model_name.lower()
    plain = re.sub(r"[^a-z0-9-]", "-", lowered).strip("-")
    if not plain[:1].isalpha():
        plain = f"model-{plain}".rstrip("-")
    if lowered in zoo.MODELS or (plain == lowered and len(plain) <= _MAX_LENGTH and plain not in _RESERVED):
        return plain
    digest = hashlib.sha256(lowered.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{plain[: _MAX_LENGTH - 9].rstrip('-')}-{digest}"


def labels(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": name, "app.kubernetes.io/managed-by": "torchcrate"}


def selector(name: str) -> str:
    return ",".join(f"{key}={value}" for key, value in labels(name).items())
