"""A layer as gzip, with no name or time in its header. ISA-L is over ten times as fast as zlib here."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

import isal
from isal import isal_zlib

from torchcrate.builder import cache
from torchcrate.builder.image.types import Layer
from torchcrate.builder.registry.oci import Blob

# The compressed bytes depend on the level and on the size of the pieces that the compressor is fed.
_LEVEL = 1
_PIECE = 1 << 20
_OPENING = 16
_GZIP_FRAME = 31


class Gzip:
    """Compresses `source` anew each time it is iterated. `blob` describes the last pass, if that ended."""

    def __init__(self, source: Path, on_read: Callable[[int], None] = lambda position: None) -> None:
        self._source, self._on_read = source, on_read
        self.blob: Blob | None = None

    def __iter__(self) -> Iterator[bytes]:
        self.blob, digest, size = None, hashlib.sha256(), 0
        # An empty piece would end an HTTP body.
        for piece in filter(None, self._pieces()):
            digest.update(piece)
            size += len(piece)
            yield piece
        self.blob = Blob(f"sha256:{digest.hexdigest()}", size)

    def write_to(self, write: Callable[[bytes], object]) -> Blob:
        for piece in self:
            write(piece)
        assert self.blob
        return self.blob

    def _pieces(self) -> Iterator[bytes]:
        compressor = isal_zlib.compressobj(_LEVEL, wbits=_GZIP_FRAME)
        with self._source.open("rb") as file:
            # ISA-L's main loop, when it starts a stream, hashes its own memory address, which now and then
            # changes the output. A few flushed bytes keep it from being the one to start.
            yield compressor.compress(file.read(_OPENING)) + compressor.flush(isal_zlib.Z_SYNC_FLUSH)
            while piece := file.read(_PIECE):
                self._on_read(file.tell())
                yield compressor.compress(piece)
        yield compressor.flush()


def blob_of(layer: Layer, on_read: Callable[[int], None] = lambda position: None) -> Blob:
    """The digest and size that `layer` has once compressed."""
    key = cache.key_of(layer.diff_id, isal.__version__)
    if known := cache.recall("compressed-layers", key):
        return Blob(*known)
    blob = Gzip(layer.path, on_read).write_to(lambda piece: None)
    cache.remember("compressed-layers", key, [blob.digest, blob.size])
    return blob
