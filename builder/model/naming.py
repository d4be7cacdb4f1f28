"""The `<model>` in file and image names."""

import hashlib
import re
import unicodedata
from pathlib import Path

from torchcrate.builder.errors import InputError
from torchcrate.builder.model.sources.spec import Factory, Scripted, Timm, Torchvision, source_of
from torchcrate.builder.settings.model import ModelSettings

MAX_LENGTH = 64
# A factory with a name like these says less about the model than its file's name does.
_GENERIC = re.compile(r"(?:(?:build|create|make|get|load)_?)?(?:model|net|network)?|factory|main", re.I)
_EXPORTED_SUFFIX = re.compile(r"_[gc]pu_\d+(?:x\d+)?_\d+$")


def model_name(settings: ModelSettings) -> str:
    """ASCII letters, digits, `_`, `.` and `-`: safe in a path, a URL and a command."""
    if settings.name is not None:
        if re.search(r"[/\\]|\.\.", settings.name) or not any(map(str.isalnum, settings.name)):
            raise InputError(
                f"NAME={settings.name!r} cannot name a file.",
                "Use letters, digits, '_', '.' and '-'. REGISTRY and TAG set the rest of an image's name.",
            )
        return _safe(settings.name)
    match source_of(settings):
        case Torchvision(name) | Timm(name):
            return _safe(name)
        case Scripted(path):
            return _safe(_EXPORTED_SUFFIX.sub("", path.stem))
        case Factory(where, attribute):
            last = attribute.rpartition(".")[2]
            module = where.stem if isinstance(where, Path) else where.rpartition(".")[2]
            return _safe(module if _GENERIC.fullmatch(last) else last)


def _safe(text: str) -> str:
    unaccented = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    name = re.sub(r"[^A-Za-z0-9_.-]+|\.{2,}", "-", unaccented).strip("._-")
    if name and name == text and len(name) <= MAX_LENGTH:
        return name
    # Something was lost, so a hash keeps two such names apart.
    digest = hashlib.sha256(unicodedata.normalize("NFC", text).encode(errors="backslashreplace")).hexdigest()[
        :8
    ]
    return f"{name[: MAX_LENGTH - 9].rstrip('._-') or 'model'}-{digest}"
