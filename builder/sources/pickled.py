"""What a pickle holds, read from its opcodes. Runs none of them, and imports no torch."""

import pickletools
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources.checkpoint.kinds import kind_of


def model_class(path: Path) -> str | None:
    """The dotted name of the first `nn.Module`'s class in a file from torch.save, if it holds one."""
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        if kind_of(path) == "pickle":
            return next(filter(None, map(_first_module, _pickles(path))), None)
    return None


def require_consent(settings: ModelSettings, what: str, otherwise: str) -> None:
    if not settings.allow_pickle:
        raise InputError(
            f"MODEL={settings.model} is {what}, and loading it runs whatever code the file names.",
            f"If you trust the file, set ALLOW_PICKLE=1. Otherwise {otherwise}.",
        )


def _pickles(path: Path) -> Iterator[bytes | IO[bytes]]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            yield from (archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
        return
    # The old format is a row of pickles: a magic number, a version, the system, then the object.
    with path.open("rb") as file:
        yield from [file] * 4


def _first_module(data: bytes | IO[bytes]) -> str | None:
    """A module is written as its class and then its attributes, of which `_parameters` comes early."""
    name, texts = None, ("", "")
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "GLOBAL":
            name = str(argument).replace(" ", ".")
        elif opcode.name == "STACK_GLOBAL":
            name = ".".join(texts)
        elif argument == "_parameters":
            return name
        elif isinstance(argument, str):
            texts = (texts[1], argument)
    return None
