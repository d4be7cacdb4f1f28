"""The `<model>` in file and image names."""

import hashlib
import re
import unicodedata

from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import source_of

MAX_LENGTH = 64


def model_name(settings: ModelSettings) -> str:
    """ASCII letters, digits, `_`, `.` and `-`: safe in a path, a URL and a command."""
    if settings.name is not None:
        if re.search(r"[/\\]|\.\.", settings.name) or not any(map(str.isalnum, settings.name)):
            raise InputError(
                f"NAME={settings.name!r} cannot name a file.",
                "Use letters, digits, '_', '.' and '-'. REGISTRY and TAG set the rest of an image's name.",
            )
        return _safe(settings.name)
    return _safe(source_of(settings).name)


def _safe(text: str) -> str:
    unaccented = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    name = re.sub(r"[^A-Za-z0-9_.-]+|\.{2,}", "-", unaccented).strip("._-")
    if name and name == text and len(name) <= MAX_LENGTH:
        return name
    # Something was lost, so a hash keeps two such names apart.
    digest = hashlib.sha256(unicodedata.normalize("NFC", text).encode(errors="backslashreplace")).hexdigest()
    return f"{name[: MAX_LENGTH - 9].rstrip('._-') or 'model'}-{digest[:8]}"
