"""Taking damaged metadata out of a file. Viewers skip it; Pillow often refuses the whole picture."""

import re
import zlib
from collections.abc import Iterator

_PNG = b"\x89PNG\r\n\x1a\n"
_JPEG = b"\xff\xd8"
_JPEG_SCAN, _JPEG_COMMENT = 0xDA, 0xFE
# A real file has a few dozen segments, or a chunk for every 8 kB.
_MOST_PARTS = 20_000


def stripped(data: bytes) -> Iterator[bytes]:
    """The file with EXIF as its only metadata, for the orientation's sake, and then with none."""
    for keep_exif in (True, False):
        if data.startswith(_PNG):
            shorter = b"".join(_png_chunks(data, keep_exif))
        elif data.startswith(_JPEG):
            shorter = b"".join(_jpeg_segments(data, keep_exif))
        elif data[4:8] == b"ftyp":
            # AVIF keeps its orientation elsewhere, and an item of an unknown type is skipped.
            shorter = re.sub(rb"(?s)(infe.{8,10})Exif", rb"\1skip", data[:8192]) + data[8192:]
        else:
            return
        if shorter != data:
            yield (data := shorter)


def _png_chunks(data: bytes, keep_exif: bool) -> Iterator[bytes]:
    yield _PNG
    start = len(_PNG)
    for _ in range(_MOST_PARTS):
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if end > len(data):
            break
        chunk, kind = data[start:end], data[start + 4 : start + 8]
        intact_exif = kind == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if not kind[:1].islower() or kind == b"tRNS" or (keep_exif and intact_exif):
            yield chunk
        start = end
    yield data[start:]


def _jpeg_segments(data: bytes, keep_exif: bool) -> Iterator[bytes]:
    yield _JPEG
    start = len(_JPEG)
    for _ in range(_MOST_PARTS):
        if start + 4 > len(data) or data[start] != 0xFF or (marker := data[start + 1]) == _JPEG_SCAN:
            break
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        segment = data[start:end]
        is_metadata = 0xE0 <= marker <= 0xEF or marker == _JPEG_COMMENT
        names_colour_space = segment[4:9] == b"Adobe" and len(segment) >= 16
        if not is_metadata or names_colour_space or (keep_exif and segment[4:8] == b"Exif"):
            yield segment
        start = end
    yield data[start:]
