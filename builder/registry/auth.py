"""Answering a registry's challenge: with the password, or with a token that is renewed as it expires."""

import re
import time
from dataclasses import dataclass, field
from threading import Lock
from urllib.parse import urlencode

import httpx

from torchcrate.builder.registry import credentials, failures
from torchcrate.builder.registry.credentials import Login
from torchcrate.builder.registry.oci import MALFORMED
from torchcrate.builder.registry.transport import HttpTransport, address, origin

Scopes = tuple[str, ...]

_CLIENT = "torchcrate"
_DEFAULT_TOKEN_SECONDS = 60


@dataclass(frozen=True)
class _Token:
    value: str = field(repr=False)
    renew_at: float


class Authenticator:
    """Looks for a login only once the registry asks for one. Safe to share between threads."""

    def __init__(self, transport: HttpTransport, repository: str) -> None:
        self._transport = transport
        self._repository = repository
        self._lock = Lock()
        self._scheme = ""
        self._parameters: dict[str, str] = {}
        self._tokens: dict[Scopes, _Token] = {}
        self.login: Login | None = None
        self.secrets: list[str] = []

    def challenged(self, response: httpx.Response, scopes: Scopes = ()) -> bool:
        """Take note of a 401. False if a further try cannot help."""
        if response.status_code != 401 or origin(response.url) != origin(self._transport.url):
            return False
        challenge = response.headers.get("WWW-Authenticate", "")
        found = re.search(r"(?i)\b(bearer)\s(.*)", challenge) or re.search(r"(?i)\b(basic)\b(.*)", challenge)
        if not found:
            return False
        pairs = re.findall(r'(\w+)=(?:"([^"]*)"|([^,\s]*))', found[2])
        with self._lock:
            self._scheme = found[1].lower()
            self._parameters = {key.lower(): quoted or bare for key, quoted, bare in reversed(pairs)}
            self._tokens.pop(scopes, None)
            # A helper's password expires too.
            self.login = credentials.find(self._transport.host, self._repository)
            if self.login:
                self.secrets += [self.login.secret, self.login.basic]
            # Sending a wrong password twice would only bring a lock-out nearer.
            refused = response.request.headers.get("Authorization")
            return self._scheme == "bearer" or bool(self.login and refused != f"Basic {self.login.basic}")

    def header(self, scopes: Scopes) -> tuple[httpx.URL, str] | None:
        with self._lock:
            if self._scheme != "bearer":
                return (self._transport.url, f"Basic {self.login.basic}") if self.login else None
            if scopes not in self._tokens or time.time() >= self._tokens[scopes].renew_at:
                self._tokens[scopes] = self._fetch(scopes)
            return self._transport.url, f"Bearer {self._tokens[scopes].value}"

    def _fetch(self, scopes: Scopes) -> _Token:
        host = self._transport.host
        asked_at = time.time()
        try:
            response = self._ask(address(self._parameters["realm"]), scopes)
            if not response.is_success:
                raise self._refusal(response)
            answer = response.json()
            value = answer.get("token") or answer["access_token"]
            if not re.fullmatch("[!-~]+", value):
                raise ValueError("not a header's value")
            seconds = float(answer.get("expires_in") or _DEFAULT_TOKEN_SECONDS)
        except MALFORMED:
            raise failures.RegistryError(
                f"The token service of {host} gave no token.", "Check the registry's authentication settings."
            ) from None
        self.secrets.append(value)
        # Renewing early spares a layer from being refused after it has been sent.
        return _Token(value, asked_at + seconds / 2)

    def _ask(self, realm: httpx.URL, scopes: Scopes) -> httpx.Response:
        service = {"service": self._parameters.get("service", "")}
        if self.login and self.login.is_identity_token:
            form = {"grant_type": "refresh_token", "refresh_token": self.login.secret, "client_id": _CLIENT}
            return self._transport.send(
                "POST",
                realm,
                headers={"Content-Type": "application/x-www-form-urlencoded"},
                body=urlencode({**form, **service, "scope": " ".join(scopes)}).encode(),
                redirects=False,  # the secret is in the body
            )
        return self._transport.send(
            "GET",
            realm.copy_merge_params({**service, "scope": list(scopes)}),
            authorization=(realm, f"Basic {self.login.basic}") if self.login else None,
        )

    def _refusal(self, response: httpx.Response) -> failures.RegistryError:
        host = self._transport.host
        said = failures.words_of(response, self.secrets)
        if failures.is_transient(response):
            return failures.transient(response, f"The token service of {host} answered {said}.")
        user = self.login.user if self.login else None
        cause, remedy = failures.explain(401, said, f"{host}/{self._repository}", user)
        return failures.RegistryError(f"Cannot get a token: {cause} ({said}).", remedy, 401)
