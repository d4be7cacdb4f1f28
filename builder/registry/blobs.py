"""Compressing a layer, and sending one blob until the registry has it."""

import hashlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from threading import Event
from typing import IO

import httpx
from isal import isal_zlib

from torchcrate.builder.registry import failures
from torchcrate.builder.registry.client import Repository
from torchcrate.builder.registry.oci import Blob
from torchcrate.builder.registry.transport import location

# The compressed bytes depend on the level and on the size of the pieces that the compressor is fed.
_LEVEL = 1
_PIECE = 1 << 20
_OPENING = 16
_GZIP_FRAME = 31


def _stop_if(cancelled: Event) -> None:
    if cancelled.is_set():
        raise failures.RegistryError("The push was cancelled.")


def compress(source: Path, target: IO[bytes], cancelled: Event) -> Blob:
    """Write gzip with no name or time in its header. ISA-L is over ten times as fast as zlib here."""
    compressor = isal_zlib.compressobj(_LEVEL, wbits=_GZIP_FRAME)
    digest = hashlib.sha256()
    size = 0

    def write(data: bytes) -> None:
        nonlocal size
        size += len(data)
        digest.update(data)
        target.write(data)

    with source.open("rb") as file:
        # ISA-L's main loop, when it starts a stream, hashes its own memory address, which now and then
        # changes the output. A few flushed bytes keep it from being the one to start.
        write(compressor.compress(file.read(_OPENING)) + compressor.flush(isal_zlib.Z_SYNC_FLUSH))
        while piece := file.read(_PIECE):
            _stop_if(cancelled)
            write(compressor.compress(piece))
    write(compressor.flush())
    return Blob(f"sha256:{digest.hexdigest()}", size)


def put_bytes(repository: Repository, data: bytes, what: str) -> Blob:
    blob = Blob.of(data)
    put(repository, blob, io.BytesIO(data), what)
    return blob


def put(
    repository: Repository,
    blob: Blob,
    file: IO[bytes],
    what: str,
    sent: Callable[[int], None] = lambda position: None,
) -> bool:
    """False if the registry had it already. `sent` is told how far into the file the upload is."""
    uploaded = False
    chunk_size = (repository.registry.settings.upload_chunk_mb or 0) * 1_000_000

    def transmit(method: str, url: httpx.URL, start: int, end: int) -> httpx.Response:
        def body() -> Iterator[bytes]:
            file.seek(start)
            for position in range(start, end, _PIECE):
                _stop_if(repository.registry.cancelled)
                yield file.read(min(_PIECE, end - position))
                sent(file.tell())

        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(end - start)}
        if method == "PATCH":
            headers["Content-Range"] = f"{start}-{end - 1}"
        try:
            response = repository.send(method, url, headers, body)
            if response.status_code in (404, 416) or "DIGEST_INVALID" in response.text:
                raise failures.transient(response, f"{repository.registry.host} lost a part of {what}.")
        except failures.TransientError:
            # A time limit shows as a dropped connection, a gateway's error or a forgotten upload.
            repository.registry.uploads.stop_sharing()
            raise
        return repository.checked(response, f"upload {what}")

    def attempt() -> None:
        nonlocal uploaded
        # Asked before every try, since the last one may have lost only its reply.
        if repository.send("HEAD", repository.url(f"blobs/{blob.digest}")).is_success:
            return
        response = repository.start_upload()
        uploaded = True
        start = 0
        if 0 < chunk_size < blob.size:
            least = response.headers.get("OCI-Chunk-Min-Length", "")
            size = max(chunk_size, int(least) if least.isdecimal() else 0)
            while start < blob.size:
                end = min(start + size, blob.size)
                response = transmit("PATCH", location(response), start, end)
                start = end
        # The query so far is the registry's own, and must come back byte for byte.
        url = location(response)
        query = b"&".join(filter(None, [url.query, str(httpx.QueryParams(digest=blob.digest)).encode()]))
        transmit("PUT", url.copy_with(query=query), start, blob.size)

    def attempt_in_turn() -> None:
        # The wait comes before the upload starts, and the registry's clock with it.
        with repository.registry.uploads.turn():
            _stop_if(repository.registry.cancelled)
            attempt()

    repository.retrying(attempt_in_turn)
    return uploaded
