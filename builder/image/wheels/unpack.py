"""A wheel's files as they go into the image, read straight from the wheel."""

import csv
import io
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from isal import igzip_lib, isal_zlib

from torchcrate.builder.errors import StepError
from torchcrate.builder.image import tar

# Only what compiles, type-checks or tests code. No shared library is dropped but torch's own test fixtures.
_UNUSED = re.compile(
    r""".*\.(?:h|hpp|hh|cuh|inl|a|cmake|pyi|pxd|pyx|pyc|bc)
      | torch/(?:include|test|share)/.*
      | torch/bin/(?!torch_shm_manager).*
      | nvidia/.*/include/.*
      | (?:numpy|sympy|mpmath|networkx)/(?:.*/)?tests/.*
      | [^/]*\.data/(?!purelib/|platlib/).*""",
    re.VERBOSE,
)
# Of the user's packages, anything else may be in use: scikit-image reads its .pyi files as it is imported.
_NOT_IMPORTED = re.compile(r".*\.pyc|[^/]*\.data/(?!purelib/|platlib/).*")
# A zip member's own header ends with the lengths of the two fields between it and the data.
_LOCAL_HEADER = struct.Struct("<26xHH")
_REMEDY = "Delete it and run with REFRESH=1 (--refresh)."


def wheel_files(wheel: Path, whole: bool = False) -> list[tar.Member]:
    """Paths are relative to the folder on `sys.path`. RECORD lists what was kept."""
    unused = _NOT_IMPORTED if whole else _UNUSED
    try:
        opened = zipfile.ZipFile(wheel)  # stays open for as long as one of the files is referred to
        kept = {m.filename: m for m in opened.infolist() if not (m.is_dir() or unused.fullmatch(m.filename))}
        record = next(name for name in kept if re.fullmatch(r"[^/]*\.dist-info/RECORD", name))
        rows = list(csv.reader(opened.read(record).decode().splitlines()))
    except (zipfile.BadZipFile, zlib.error, StopIteration) as error:
        raise StepError(f"{wheel} is not a wheel.", _REMEDY) from error
    if escaping := [name for name in kept if name.startswith("/") or ".." in name.split("/")]:
        raise StepError(f"{wheel.name} would write outside its folder: {escaping[0]}")
    listing = io.StringIO()
    csv.writer(listing).writerows([_installed(row[0]), *row[1:]] for row in rows if row and row[0] in kept)
    files = [
        tar.Member(
            _installed(name), m.file_size, partial(_chunks, opened, m), bool(m.external_attr >> 16 & 0o100)
        )
        for name, m in kept.items()
        if name != record
    ]
    return [*files, tar.from_bytes(record, listing.getvalue().encode())]


def _installed(name: str) -> str:
    return re.sub(r"^[^/]*\.data/(?:purelib|platlib)/", "", name)


def _chunks(wheel: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    try:
        if member.compress_type == zipfile.ZIP_DEFLATED:
            yield from _inflated(Path(str(wheel.filename)), member)
            return
        with wheel.open(member) as file:
            yield from iter(partial(file.read, tar.CHUNK), b"")
    except (zipfile.BadZipFile, isal_zlib.error, struct.error, EOFError) as error:  # type: ignore[misc]
        raise StepError(f"{wheel.filename} is damaged at {member.filename}.", _REMEDY) from error


def _inflated(wheel: Path, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """zipfile can only use zlib, which takes twice as long as ISA-L over gigabytes of CUDA libraries."""
    inflater, checksum = igzip_lib.IgzipDecompressor(), 0
    with wheel.open("rb", buffering=0) as file:
        file.seek(member.header_offset)
        file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
        while not inflater.eof:
            piece = b""
            if inflater.needs_input and not (piece := file.read(tar.CHUNK)):
                raise EOFError
            chunk = inflater.decompress(piece, tar.CHUNK)
            checksum = isal_zlib.crc32(chunk, checksum)
            yield chunk
    if checksum != member.CRC:
        raise zipfile.BadZipFile
