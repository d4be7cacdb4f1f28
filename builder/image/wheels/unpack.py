"""A wheel's files as they go into the image, read straight from the wheel."""

import csv
import io
import re
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from isal import isal_zlib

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
_REMEDY = "Delete it and run with REFRESH=1 (--refresh)."
_LOCAL_HEADER = struct.Struct("<26xHH")


def wheel_files(wheel: Path) -> list[tar.File]:
    """Paths are relative to the folder on `sys.path`. RECORD lists what was kept."""
    try:
        with zipfile.ZipFile(wheel) as opened:
            kept = {
                m.filename: m for m in opened.infolist() if not (m.is_dir() or _UNUSED.fullmatch(m.filename))
            }
            record = next(name for name in kept if re.fullmatch(r"[^/]*\.dist-info/RECORD", name))
            rows = list(csv.reader(opened.read(record).decode().splitlines()))
    except (zipfile.BadZipFile, StopIteration) as error:
        raise StepError(f"{wheel} is not a wheel.", _REMEDY) from error
    if escaping := [name for name in kept if name.startswith("/") or ".." in name.split("/")]:
        raise StepError(f"{wheel.name} would write outside its folder: {escaping[0]}")
    listing = io.StringIO()
    csv.writer(listing).writerows([_installed(row[0]), *row[1:]] for row in rows if row and row[0] in kept)
    files = [
        tar.File(
            _installed(name), m.file_size, partial(_chunks, wheel, m), bool(m.external_attr >> 16 & 0o100)
        )
        for name, m in kept.items()
        if name != record
    ]
    return [*files, tar.from_bytes(record, listing.getvalue().encode())]


def _installed(name: str) -> str:
    return re.sub(r"^[^/]*\.data/(?:purelib|platlib)/", "", name)


def _chunks(wheel: Path, member: zipfile.ZipInfo) -> Iterator[bytes]:
    checksum = 0
    with suppress(isal_zlib.error, zipfile.BadZipFile):  # type: ignore[arg-type]
        for chunk in _inflated(wheel, member):
            checksum = isal_zlib.crc32(chunk, checksum)
            yield chunk
    if checksum != member.CRC:
        raise StepError(f"{wheel} is damaged at {member.filename}.", _REMEDY)


def _inflated(wheel: Path, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """With ISA-L, which is several times faster than zipfile."""
    if member.compress_type != zipfile.ZIP_DEFLATED:
        with zipfile.ZipFile(wheel) as opened, opened.open(member) as file:
            yield from iter(partial(file.read, tar.CHUNK), b"")
        return
    header = b"".join(tar.read_chunks(wheel, member.header_offset, _LOCAL_HEADER.size))
    start = member.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(header))
    inflater = isal_zlib.decompressobj(-15)
    for packed in tar.read_chunks(wheel, start, member.compress_size):
        while packed and not inflater.eof:
            yield inflater.decompress(packed, tar.CHUNK)
            packed = inflater.unconsumed_tail
    yield inflater.flush()
