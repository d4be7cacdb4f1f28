"""The distribution API: one registry, and the repositories in it."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from threading import Event
from typing import Any, Self, TypeVar

import httpx

from torchcrate.builder.reference import DOCKER_HUB, Reference
from torchcrate.builder.registry import failures, oci
from torchcrate.builder.registry.auth import Authenticator, Scopes
from torchcrate.builder.registry.credentials import canonical_host
from torchcrate.builder.registry.failures import RegistryError
from torchcrate.builder.registry.oci import Blob, Manifest
from torchcrate.builder.registry.transport import (
    NOT_CONNECTED,
    Body,
    HttpTransport,
    address,
    location,
    origin,
)
from torchcrate.builder.registry.upload_turns import UploadTurns
from torchcrate.builder.settings.push import PushSettings

T = TypeVar("T")

_ACCEPT = {"Accept": ", ".join(oci.MANIFEST_TYPES)}
_MAX_PAGES = 20
_RETRIES_WHEN_UNREACHABLE = 2


class Registry:
    def __init__(self, transport: HttpTransport, repository: str, settings: PushSettings) -> None:
        self.host = transport.host
        self.settings = settings
        self.transport = transport
        self.auth = Authenticator(transport, repository)
        self.cancelled = Event()
        self.uploads = UploadTurns()

    def stop_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise RegistryError("The push was cancelled.")

    def ping(self) -> None:
        def attempt() -> httpx.Response:
            try:
                return self._unless_transient(self.transport.ping())
            except failures.TransientError as error:
                # A wrong name should not take as long to report as a busy registry is waited for.
                if isinstance(error.__cause__, NOT_CONNECTED):
                    error.most_retries = _RETRIES_WHEN_UNREACHABLE
                raise

        response = failures.retrying(attempt, self.settings.registry_retries, self.cancelled)
        if response.status_code not in (200, 401, 403):
            raise RegistryError(
                f"{self.host} is not an image registry: /v2/ answered {response.status_code}.",
                "Check the name and the port.",
            )
        self.auth.challenged(response)

    def send(
        self, method: str, url: httpx.URL, scopes: Scopes, headers: Mapping[str, str], body: Body
    ) -> httpx.Response:
        """One try, and one more if the login had to be renewed."""

        def once() -> httpx.Response:
            authorization = self.auth.header(scopes)
            return self.transport.send(method, url, headers=headers, body=body, authorization=authorization)

        response = once()
        return self._unless_transient(once() if self.auth.challenged(response, scopes) else response)

    def _unless_transient(self, response: httpx.Response) -> httpx.Response:
        if failures.is_transient(response):
            said = failures.words_of(response, self.auth.secrets)
            raise failures.transient(response, f"{self.host} answered {said}.")
        return response


@dataclass(frozen=True)
class Repository:
    registry: Registry
    path: str
    writing: bool
    retries: int

    @property
    def name(self) -> str:
        return f"{self.registry.host}/{self.path}"

    @property
    def scope(self) -> str:
        return f"repository:{self.path}:{'pull,push' if self.writing else 'pull'}"

    def sibling(self, path: str, *, writing: bool = False) -> Self:
        """Another repository in the registry. It only saves time, so it is not waited for long."""
        return replace(self, path=path, writing=writing, retries=min(self.retries, 2))

    def retrying(self, action: Callable[[], T]) -> T:
        return failures.retrying(action, self.retries, self.registry.cancelled)

    def url(self, tail: str) -> httpx.URL:
        return self.registry.transport.url.join(f"/v2/{self.path}/{tail}")

    def send(
        self, method: str, url: httpx.URL, headers: Mapping[str, str] | None = None, body: Body = None
    ) -> httpx.Response:
        return self.registry.send(method, url, (self.scope,), headers or {}, body)

    def checked(self, response: httpx.Response, doing: str) -> httpx.Response:
        if response.is_success:
            return response
        auth = self.registry.auth
        said = failures.words_of(response, auth.secrets)
        if origin(response.url) == origin(self.registry.transport.url):
            user = auth.login.user if auth.login else None
            request = response.request
            manifest = request.method == "PUT" and request.url.path.split("/")[-2:-1] == ["manifests"]
            cause, remedy = failures.explain(response.status_code, said, self.name, user, manifest=manifest)
        else:
            cause = f"{self.registry.host} sent the request on to {response.url.host}, which refused it"
            remedy = (
                "A login is never sent to another host. Use the registry's own name, or check its storage."
            )
        raise RegistryError(f"Cannot {doing}: {cause} ({said}).", remedy, response.status_code)

    def _read(self, method: str, tail: str, doing: str) -> httpx.Response | None:
        response = self.retrying(lambda: self.send(method, self.url(tail), _ACCEPT))
        return None if response.status_code == 404 else self.checked(response, doing)

    def manifest(self, tag_or_digest: str) -> Manifest | None:
        if not (response := self._read("GET", f"manifests/{tag_or_digest}", f"read {self.name}")):
            return None
        with self.expecting("a manifest"):
            media_type = response.json().get("mediaType") or response.headers["Content-Type"]
            manifest = Manifest(media_type.partition(";")[0], response.content)
            if ":" in tag_or_digest and manifest.digest != tag_or_digest:
                raise ValueError("the content does not match its digest")
        return manifest

    def optional_manifest(self, tag_or_digest: str) -> Manifest | None:
        """For a manifest that may well be missing. Another request must prove the caller's access."""
        with missing_if_forbidden():
            return self.manifest(tag_or_digest)
        return None

    def put_manifest(self, manifest: Manifest, tag: str | None = None) -> httpx.Response | None:
        """None if it was there already: an immutable tag refuses even the same manifest."""
        target = tag or manifest.digest

        def put() -> httpx.Response | None:
            url = self.url(f"manifests/{target}")
            known = self.send("HEAD", url, _ACCEPT)
            if known.is_success and "Docker-Content-Digest" not in known.headers:
                known.headers["Docker-Content-Digest"] = oci.digest_of(self.send("GET", url, _ACCEPT).content)
            if known.is_success and known.headers["Docker-Content-Digest"] == manifest.digest:
                return None
            response = self.send("PUT", url, {"Content-Type": manifest.media_type}, manifest.data)
            return self.checked(response, f"write the tag {tag}" if tag else "write a manifest")

        return self.retrying(put)

    def has(self, blob: Blob) -> bool:
        """A real denial shows in the upload that follows."""
        with missing_if_forbidden():
            return self._read("HEAD", f"blobs/{blob.digest}", f"read {self.name}") is not None
        return False

    def json_blob(self, descriptor: dict[str, Any]) -> dict[str, Any]:
        with self.expecting("a JSON document"):
            digest = Blob.from_descriptor(descriptor).digest
            response = self._read("GET", f"blobs/{digest}", f"read {self.name}")
            if response is None or oci.digest_of(response.content) != digest:
                raise ValueError("the content is missing, or does not match its digest")
            return dict(json.loads(response.content))

    def start_upload(self) -> httpx.Response:
        return self.checked(self.send("POST", self.url("blobs/uploads/")), f"push to {self.name}")

    def cancel_upload(self, started: httpx.Response) -> None:
        with suppress(RegistryError):
            self.send("DELETE", location(started))

    def mount(self, blob: Blob, source: str) -> bool:
        """Link a blob from the repository `source`. False if the registry wants it uploaded."""
        url = self.url("blobs/uploads/").copy_merge_params({"mount": blob.digest, "from": source})
        scopes = (self.scope, self.sibling(source).scope)
        try:
            response = self.retrying(lambda: self.registry.send("POST", url, scopes, {}, None))
        except RegistryError:
            return False
        if response.status_code == httpx.codes.ACCEPTED:
            self.cancel_upload(response)
        return response.status_code == httpx.codes.CREATED

    def tags(self) -> list[str]:
        return [str(tag) for tag in self.listing(self.url("tags/list"), "tags") or []]

    def listing(self, url: httpx.URL, key: str, scope: str | None = None) -> list[Any] | None:
        """The items under `key` on each page, or None where the registry offers no such list."""
        items: list[Any] = []

        def page() -> httpx.Response:
            return self.registry.send("GET", url, (scope or self.scope,), {}, None)

        for _ in range(_MAX_PAGES):
            if not (response := self.retrying(page)).is_success:
                return items or None
            try:
                items += response.json()[key] or []
                if "next" not in response.links:
                    break
                url = address(response.links["next"]["url"], response.url)
            except oci.MALFORMED:
                return items or None
        return items

    @contextmanager
    def expecting(self, what: str) -> Iterator[None]:
        try:
            yield
        except oci.MALFORMED as error:
            raise RegistryError(
                f"{self.name} holds {what} that cannot be used ({failures.printable(str(error))}).",
                "Check that the name is a container image's, and the proxy before the registry.",
            ) from error


@contextmanager
def missing_if_forbidden() -> Iterator[None]:
    """Artifactory answers 403 for what a virtual repository lacks, if the login may not read all of it."""
    try:
        yield
    except RegistryError as error:
        if error.status != httpx.codes.FORBIDDEN:
            raise


def full_name(reference: Reference) -> str:
    """`host/path`, with what a short name leaves out."""
    host = canonical_host(reference.host)
    official = host == DOCKER_HUB and "/" not in reference.repository
    return f"{host}/{'library/' * official}{reference.repository}"


@contextmanager
def connect(reference: Reference, settings: PushSettings, *, writing: bool = False) -> Iterator[Repository]:
    host, _, path = full_name(reference).partition("/")
    with closing(HttpTransport(host, settings.registry_ca, settings.plain_http)) as transport:
        registry = Registry(transport, path, settings)
        try:
            registry.ping()
            yield Repository(registry, path, writing, settings.registry_retries)
        finally:
            registry.cancelled.set()
