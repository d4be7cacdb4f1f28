"""What a weights file is, by its content. Imports no torch."""

import zipfile
from pathlib import Path
from typing import BinaryIO, Literal

Kind = Literal["safetensors", "pickle", "torchscript", "export", "onnx"]

# What torch.save wrote first before version 1.6.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def kind_of(path: Path) -> Kind | None:
    with path.open("rb") as file:
        head = file.read(32)
    if head.startswith(b"PK\x03\x04"):
        return _archive_kind(path)
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") < path.stat().st_size:
        return "safetensors"
    if _LEGACY_MAGIC in head:
        return "pickle"
    # A protocol buffer that opens with ONNX's version, then the producer or the graph.
    return "onnx" if head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x3a") else None


def _archive_kind(path: Path) -> Kind | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return None
    if "constants.pkl" in names:
        return "torchscript"
    if "archive_format" in names:
        return "export"
    return "pickle" if "data.pkl" in names else None


def script_code(file: Path | BinaryIO) -> bytes:
    """All the code in a TorchScript file."""
    with zipfile.ZipFile(file) as archive:
        return b"\n".join(archive.read(name) for name in archive.namelist() if name.endswith(".py"))
