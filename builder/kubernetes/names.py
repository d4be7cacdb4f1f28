"""What the objects are called, and the labels that mark them as ours."""

import hashlib
import re

from torchcrate.builder.errors import InputError
from torchcrate.builder.sources.from_torchvision import zoo

# On pods: tells one version's from another's.
REVISION_LABEL = "torchcrate.dev/revision"
INFERENCE_SERVICES = "inferenceservices.serving.kserve.io"

# Of a Service's name, a label's value, and each part of a host name.
_LABEL_LENGTH = 63
# Leaves room for a suffix. Another value would rename what is deployed.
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


def check_for_kserve(name: str, namespace: str | None) -> None:
    """KServe accepts a longer name, and then never starts its pod."""
    label, host = f"isvc.{name}-predictor", f"{name}-predictor-{namespace or ''}"
    longest = max(label, host, key=len)
    if (excess := len(longest) - _LABEL_LENGTH) <= 0:
        return
    room = len(name) - excess
    remedies = [f"a NAME of at most {room} lower-case letters, digits and dashes"] if room > 0 else []
    if len(label) <= _LABEL_LENGTH:
        remedies.append(f"a NAMESPACE of at most {len(namespace or '') - excess} characters")
    raise InputError(
        f"KServe would make the {'label' if longest == label else 'host name'} {longest}, "
        f"and Kubernetes allows {_LABEL_LENGTH} characters.",
        f"Give {', or '.join(remedies) or 'a shorter NAME and a shorter NAMESPACE'}.",
    )


def labels(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": name, "app.kubernetes.io/managed-by": "torchcrate"}


def selector(name: str) -> str:
    return ",".join(f"{key}={value}" for key, value in labels(name).items())
