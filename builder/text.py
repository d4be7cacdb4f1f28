"""Text files as editors and spreadsheets save them."""

import json
from pathlib import Path

from torchcrate.builder.errors import InputError

MAX_TEXT_BYTES = 32 << 20


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Decode UTF-8, or UTF-16 or UTF-32 with its byte-order mark. Every line ending becomes a newline."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    if len(data) > limit:
        most = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise InputError(f"{path} is larger than the limit of {most}.", "Check that it is the right file.")
    # Undocumented, though `json.loads` has used it since Python 3.6. tests/builder/test_text.py holds it.
    encoding = json.detect_encoding(data)
    remedy = "Save it as UTF-8 text."
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"Line {line} of {path} is not in UTF-8.", remedy) from error
    # Without a mark the byte order is a guess, and a wrong one would still give text.
    if "\0" in text or encoding.endswith(("-le", "-be")):
        raise InputError(f"{path} is binary, or UTF-16 without a byte-order mark.", remedy)
    return text.replace("\r\n", "\n").replace("\r", "\n")
