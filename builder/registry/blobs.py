"""Sending one blob until the registry has it."""

import io
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import IO

import httpx

from torchcrate.builder.registry import failures
from torchcrate.builder.registry.client import Repository
from torchcrate.builder.registry.compression import Gzip
from torchcrate.builder.registry.oci import Blob
from torchcrate.builder.registry.transport import Body, location

_PIECE = 1 << 20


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
    chunk_size = (repository.registry.settings.upload_chunk_mb or 0) * 1_000_000

    def part(start: int, end: int) -> Iterator[bytes]:
        file.seek(start)
        for position in range(start, end, _PIECE):
            repository.registry.stop_if_cancelled()
            yield file.read(min(_PIECE, end - position))
            sent(file.tell())

    def send(response: httpx.Response) -> None:
        start = 0
        if 0 < chunk_size < blob.size:
            least = response.headers.get("OCI-Chunk-Min-Length", "")
            size = max(chunk_size, int(least) if least.isdecimal() else 0)
            while start < blob.size:
                end = min(start + size, blob.size)
                headers = {"Content-Length": str(end - start), "Content-Range": f"{start}-{end - 1}"}
                body = partial(part, start, end)
                response = _transmit(repository, "PATCH", location(response), headers, body, what)
                start = end
        _finish(repository, response, blob, what, blob.size - start, partial(part, start, blob.size))

    return _until_held(repository, lambda: blob, send)


def stream(repository: Repository, gzip: Gzip, what: str) -> Blob:
    """Send it as it is compressed, in one request of unknown length, as `docker push` does."""

    def send(response: httpx.Response) -> None:
        response = _transmit(repository, "PATCH", location(response), {}, gzip.__iter__, what)
        if not gzip.blob:
            raise failures.transient(response, f"{repository.registry.host} did not read all of {what}.")
        _finish(repository, response, gzip.blob, what)

    _until_held(repository, lambda: gzip.blob, send)
    assert gzip.blob
    return gzip.blob


def _until_held(
    repository: Repository, known: Callable[[], Blob | None], send: Callable[[httpx.Response], None]
) -> bool:
    """`send` is given the answer that started an upload. False if none was needed."""
    uploaded = False

    # The wait for a turn comes before the upload starts, and the registry's clock with it.
    @repository.registry.uploads.turn()
    def attempt() -> None:
        nonlocal uploaded
        repository.registry.stop_if_cancelled()
        # Asked before every try, since the last one may have lost only its reply.
        if (blob := known()) and repository.send("HEAD", repository.url(f"blobs/{blob.digest}")).is_success:
            return
        response = repository.start_upload()
        uploaded = True
        send(response)

    repository.retrying(attempt)
    return uploaded


def _finish(
    repository: Repository, last: httpx.Response, blob: Blob, what: str, size: int = 0, body: Body = None
) -> None:
    # The query so far is the registry's own, and must come back byte for byte.
    url = location(last)
    query = b"&".join(filter(None, [url.query, str(httpx.QueryParams(digest=blob.digest)).encode()]))
    _transmit(repository, "PUT", url.copy_with(query=query), {"Content-Length": str(size)}, body, what)


def _transmit(
    repository: Repository, method: str, url: httpx.URL, headers: Mapping[str, str], body: Body, what: str
) -> httpx.Response:
    try:
        response = repository.send(method, url, {"Content-Type": "application/octet-stream", **headers}, body)
        if response.status_code in (404, 416) or "DIGEST_INVALID" in response.text:
            raise failures.transient(response, f"{repository.registry.host} lost a part of {what}.")
    except failures.TransientError:
        # A time limit shows as a dropped connection, a gateway's error or a forgotten upload.
        repository.registry.uploads.stop_sharing()
        raise
    return repository.checked(response, f"upload {what}")
