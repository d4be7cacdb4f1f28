"""Saving TorchScript so that the same model gives the same bytes in any folder."""

import io
import re
import zipfile
from pathlib import Path
from typing import Any

from torchcrate.builder import private_api
from torchcrate.builder.errors import StepError
from torchcrate.builder.source_lines import explain
from torchcrate.builder.sources.checkpoint.kinds import script_code


def save(module: Any) -> bytes:
    try:
        return bytes(module.save_to_buffer())
    except RuntimeError as error:
        raise StepError(f"The model cannot be saved: {explain(error)}") from error


def custom_operators(saved: bytes) -> set[str]:
    """Operators from outside `aten`, which saved code spells `ops.library.name(`."""
    code = script_code(io.BytesIO(saved))
    calls = re.findall(r"(?<![\w.])ops\.(\w+)\.(\w+)\(", code.decode(errors="replace"))
    return {f"{library}::{name}" for library, name in calls}


def write_without_paths(saved: bytes, path: Path) -> None:
    """Leave out the debug records, which hold the model's source and its paths, and the ID made from them."""
    copy = io.BytesIO()  # given a path, torch would put the name inside and hide a full disk's errno
    writer = private_api.ArchiveWriter(copy)
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        for member in archive.namelist():
            name = member.partition("/")[2]
            if not name.endswith((".debug_pkl", "serialization_id")):
                data = archive.read(member)
                writer.write_record(name, data, len(data))
    writer.write_end_of_file()
    path.write_bytes(copy.getbuffer())
