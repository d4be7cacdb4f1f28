"""HTTP to one registry: which certificates are trusted, where plain HTTP is allowed, and redirects."""

import ipaddress
import os
import ssl
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path

import certifi
import httpx

from torchcrate import __version__
from torchcrate.builder.errors import InputError
from torchcrate.builder.progress import log
from torchcrate.builder.reference import DOCKER_HUB
from torchcrate.builder.registry.failures import RegistryError, TransientError, printable

# A function, so that the body can be sent again.
Body = bytes | Callable[[], Iterable[bytes]] | None

NOT_CONNECTED = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)

_MAX_REDIRECTS = 8
_MAX_ANSWER_BYTES = 16 << 20
# A registry may take minutes to move a large layer into its storage before it answers.
_UPLOAD_TIMEOUT = httpx.Timeout(300, connect=15)
_TIMEOUT = httpx.Timeout(60, connect=15)


def is_loopback(hostname: str) -> bool:
    try:
        return ipaddress.ip_address(hostname).is_loopback
    except ValueError:
        return hostname == "localhost"


def address(text: str, base: httpx.URL | None = None) -> httpx.URL:
    """Raises ValueError for what httpx or the socket would only trip over later."""
    try:
        url = base.join(text) if base else httpx.URL(text)
    except httpx.InvalidURL as error:
        raise ValueError(str(error)) from error
    if not url.host or not url.raw_host.decode().encode("idna") or not 0 < (url.port or 1) < 1 << 16:
        raise ValueError("no host, or no such port")
    return url


def origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def certificate_files(host: str, pattern: str) -> list[Path]:
    """From the folders where Docker and Podman keep each registry's certificates."""
    roots: list[str | Path] = ["/etc/docker", "/etc/containers", Path.home() / ".config/containers"]
    roots.append(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    folders = [Path(root, "certs.d", host) for root in roots]
    return [file for folder in folders if os.access(folder, os.R_OK) for file in sorted(folder.glob(pattern))]


def authorities(host: str, registry_ca: Path | None) -> list[Path]:
    return [*certificate_files(host, "*.crt"), *filter(None, [registry_ca])]


def _tls(host: str, registry_ca: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    # Python 3.13 would refuse home-made authorities that the engines accept.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not context.get_ca_certs():
        context.load_verify_locations(certifi.where())
    file = None
    try:
        for file in authorities(host, registry_ca):
            context.load_verify_locations(file)
        for file in certificate_files(host, "*.cert"):
            context.load_cert_chain(file, file.with_suffix(".key"), password="")
    except OSError as error:
        raise InputError(
            f"Cannot use the certificate {file}: {error.strerror}.",
            "Give a readable PEM file; a client certificate NAME.cert needs NAME.key beside it.",
        ) from error
    return context


class HttpTransport:
    def __init__(self, host: str, registry_ca: Path | None, plain_http: bool) -> None:
        self.host = host
        self._plain_http = plain_http
        try:
            self.url = address(f"https://{'registry-1.docker.io' if host == DOCKER_HUB else host}")
        except ValueError as error:
            raise InputError(f"{host} is not an address: {error}.", "Give host[:port].") from error
        self._on_loopback = is_loopback(self.url.host)
        tls = _tls(host, registry_ca)
        try:
            self._client = httpx.Client(verify=tls, trust_env=not self._on_loopback)
        except (ValueError, ImportError, httpx.InvalidURL):
            # The exception could quote the proxy's password.
            raise InputError(
                "The proxy settings cannot be used.",
                "Give HTTPS_PROXY and ALL_PROXY as http://host:port, and NO_PROXY as a list of hosts.",
            ) from None

    def close(self) -> None:
        self._client.close()

    def ping(self) -> httpx.Response:
        """Ask for `/v2/`, and settle `url`'s scheme. A certificate that fails never leads to plain HTTP."""
        try:
            return self.send("GET", self.url.join("/v2/"))
        except TransientError as error:
            if self.url.scheme == "http" or not isinstance(error.__cause__, NOT_CONNECTED):
                raise
            plain = httpx.URL(f"http://{self.host}")
            if not self._allows(plain):
                if "WRONG_VERSION_NUMBER" in error.problem or "RECORD_LAYER_FAILURE" in error.problem:
                    raise self._no_tls(plain) from error
                raise
            response = self.send("GET", plain.join("/v2/"))
            if response.status_code == httpx.codes.BAD_REQUEST:  # a TLS port after all
                raise
            self.url = plain
            return response

    def send(
        self,
        method: str,
        url: httpx.URL,
        *,
        headers: Mapping[str, str] | None = None,
        body: Body = None,
        authorization: tuple[httpx.URL, str] | None = None,
        redirects: bool = True,
    ) -> httpx.Response:
        """`authorization` is an address and the header for it, which no other origin gets."""
        for _ in range(_MAX_REDIRECTS):
            if not self._allows(url):
                raise self._no_tls(url)
            sent = {"User-Agent": f"torchcrate/{__version__}", **(headers or {})}
            if authorization and origin(authorization[0]) == origin(url):
                sent["Authorization"] = authorization[1]
            response = self._once(method, url, sent, body)
            if not (redirects and response.has_redirect_location):
                return response
            url = location(response)
        raise RegistryError(f"{self.host} redirects in a circle.", "Check the proxy before the registry.")

    def _allows(self, url: httpx.URL) -> bool:
        local = self._on_loopback and is_loopback(url.host)
        return url.scheme == "https" or (url.scheme == "http" and (self._plain_http or local))

    def _no_tls(self, url: httpx.URL) -> RegistryError:
        return RegistryError(
            f"{self.host} would be used over plain HTTP (at {url.netloc.decode()}), "
            "which shows the login and the image to the network.",
            "Give the registry TLS, or on a network that you trust set PLAIN_HTTP=1.",
        )

    def _once(self, method: str, url: httpx.URL, headers: dict[str, str], body: Body) -> httpx.Response:
        # Made by hand, a request carries no cookie: Harbor takes one for a browser's and refuses to write.
        request = httpx.Request(method, url, headers=headers, content=body() if callable(body) else body)
        request.extensions["timeout"] = (_TIMEOUT if method in ("GET", "HEAD") else _UPLOAD_TIMEOUT).as_dict()
        server = url.netloc.decode()
        try:
            with closing(self._client.send(request, stream=True)) as response:
                content = _read(response)
        except httpx.RequestError as error:
            raise self._unreachable(server, error) from error
        # A query may hold a signature that grants access.
        log.debug("%s %s://%s%s: %d", method, url.scheme, server, printable(url.path), response.status_code)
        response.headers.pop("Content-Encoding", None)
        return httpx.Response(
            response.status_code, headers=response.headers, content=content, request=request
        )

    def _unreachable(self, server: str, error: httpx.RequestError) -> RegistryError:
        # A protocol error quotes what was sent or received.
        quotes = isinstance(error, httpx.ProtocolError)
        reason = "no complete answer" if quotes else printable(str(error)).rstrip(".") or type(error).__name__
        if "CERTIFICATE_VERIFY_FAILED" in reason:
            return RegistryError(
                f"The certificate of {server} is not trusted: {reason}.",
                f"Give its authority as REGISTRY_CA=ca.pem or in /etc/docker/certs.d/{self.host}/ca.crt, "
                "and check that the certificate is for this name.",
            )
        if isinstance(error, NOT_CONNECTED):
            return TransientError(
                f"Cannot reach {server}: {reason}.",
                "Check the registry's name and port, the network and HTTPS_PROXY. "
                "A registry without TLS that is not on loopback needs PLAIN_HTTP=1.",
            )
        return TransientError(
            f"The connection to {server} was lost: {reason}.",
            "Run the command again: finished layers are not sent twice. "
            "If a proxy cuts long requests, set UPLOAD_CHUNK_MB=50.",
        )


def _read(response: httpx.Response) -> bytes:
    content = bytearray()
    for piece in response.iter_bytes():
        content += piece
        if len(content) > _MAX_ANSWER_BYTES:
            raise RegistryError(
                f"{response.url.host} sent far more than a manifest or a report can hold.",
                "Check that the name is a registry's.",
            )
    return bytes(content)


def location(response: httpx.Response) -> httpx.URL:
    try:
        return address(response.headers["Location"], response.url)
    except (KeyError, ValueError) as error:
        raise RegistryError(
            f"{response.url.host} answered {response.status_code} without a usable Location.",
            "Check the proxy before the registry.",
        ) from error
