"""Image references: `[host/]repository[:tag][@digest]`, by the distribution project's grammar."""

import hashlib
import ipaddress
import re
from dataclasses import dataclass
from typing import Self

from torchcrate.builder.errors import InputError

TAG = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
DOCKER_HUB = "docker.io"
_LABEL = r"[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_HOST = re.compile(
    rf"(?:(?P<name>{_LABEL}(?:\.{_LABEL})*)|\[(?P<ipv6>[0-9A-Fa-f:]+)\])(?::(?P<port>[0-9]{{1,5}}))?"
)
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_PATH = re.compile(
    rf"(?P<repository>{_COMPONENT}(?:/{_COMPONENT})*)(?::(?P<tag>{TAG}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?"
)


def _is_host(text: str) -> bool:
    """The grammar alone would let through ports, labels and IPv6 addresses that cannot exist."""
    if not (match := _HOST.fullmatch(text)) or not 0 < int(match["port"] or 1) < 1 << 16:
        return False
    if match["name"]:
        return all(len(label) <= 63 for label in match["name"].split("."))
    try:
        ipaddress.IPv6Address(match["ipv6"])
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class Reference:
    """As written: `host` is None where the text named none, which engines take for Docker Hub."""

    host: str | None
    repository: str
    tag: str | None = None
    digest: str | None = None

    @property
    def name(self) -> str:
        return f"{self.host}/{self.repository}" if self.host else self.repository

    def __str__(self) -> str:
        return self.name + (f":{self.tag}" if self.tag else "") + (f"@{self.digest}" if self.digest else "")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError with the remedy."""
        first, slash, rest = text.partition("/")
        has_host = bool(slash) and (first == "localhost" or re.search("[.:A-Z]", first) is not None)
        match = _PATH.fullmatch(rest if has_host else text)
        if has_host and not _is_host(first):
            raise ValueError("Give the registry as host[:port], such as ghcr.io or localhost:5000.")
        if not match:
            raise ValueError(
                "Give an image as [host/]repository[:tag][@sha256:...], with the repository in lower case."
            )
        parsed = cls(first if has_host else None, **match.groupdict())
        if len(parsed.name) > 255:
            raise ValueError("Give an image name of at most 255 characters.")
        return parsed


def parse_given(text: str) -> Reference:
    """An image's name, as a command's argument."""
    try:
        return Reference.parse(text.strip())
    except ValueError as error:
        raise InputError(f"{text!r} is not an image's name.", str(error)) from error


def prefix(text: str) -> str:
    """What stands before `/<model>` in an image's name. A pasted https:// or a last slash is dropped."""
    text = text.removeprefix("https://").rstrip("/")
    try:
        Reference.parse(f"{text}/model")
    except ValueError:
        raise ValueError(
            "Give host[:port][/path] with the path in lower case, such as ghcr.io/team: no scheme, no tag."
        ) from None
    return text


def repository_name(model_name: str) -> str:
    """A repository that every registry takes. Names that differ by more than case stay distinct."""
    lowered = model_name.lower()
    plain = re.sub(r"[._-]{2,}", "-", re.sub(r"[^a-z0-9._-]", "-", lowered))[:64].strip("._-")
    if plain == lowered and len(plain) > 1:
        return plain
    return f"{plain or 'model'}-{hashlib.sha256(lowered.encode(errors='replace')).hexdigest()[:8]}"
