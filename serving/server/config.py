"""The server's settings. The field `max_body_mb` is the variable `TORCHCRATE_MAX_BODY_MB`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from torchcrate.preprocessing.limits import DEFAULT_LIMITS, Limits
from torchcrate.serving.errors import ConfigError

MIB = 1 << 20
_ORIGIN = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>[a-z0-9_.-]+|\[[0-9a-f:]+\])(:(?P<port>[0-9]{1,5}))?/?"
)


def _setting(default: Any, parse: Callable[[str], Any], secret: bool = False) -> Any:
    return field(default=default, repr=not secret, metadata={"parse": parse})


def _whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch("[0-9]{1,12}", text) or not low <= int(text) <= high:
            raise ValueError(f"Give a whole number from {low} to {high}.")
        return int(text)

    return parse


def _choice(*options: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in options:
            raise ValueError(f"Choose one of {', '.join(options)}.")
        return text.lower()

    return parse


def _token(text: str) -> str:
    if not re.fullmatch("[ -~]+", text):
        raise ValueError("Give one line of ASCII text, which a header can carry.")
    return text


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.lower().replace("_", "-").replace(",", " ").split())


def _origins(text: str) -> tuple[str, ...]:
    """As a browser writes them in `Origin`, since they are compared as text."""
    origins = []
    for given in text.lower().replace(",", " ").split():
        found = _ORIGIN.fullmatch(given)
        port = int(found["port"]) if found and found["port"] else None
        if given != "*" and (not found or (port or 0) > 65535):
            raise ValueError(
                f"{given!r} is not an origin. Give a scheme, a host and perhaps a port, with no path or "
                "wildcard, such as https://app.example.com or http://localhost:3000; or * for every site."
            )
        if found:
            is_usual = port is None or (found["scheme"], port) in (("http", 80), ("https", 443))
            given = f"{found['scheme']}://{found['host']}" + ("" if is_usual else f":{port}")
        origins.append(given)
    return tuple(origins)


@dataclass(frozen=True)
class Config:
    host: str = _setting("0.0.0.0", str)
    port: int = _setting(8080, _whole(0, 65535))
    grpc_port: int | None = _setting(None, _whole(0, 65535))  # None: no gRPC
    device: str | None = _setting(None, _choice("gpu", "cpu", "auto"))  # None: the model's own
    token: str | None = _setting(None, _token, secret=True)
    cors_origins: tuple[str, ...] = _setting((), _origins)
    served_name: str | None = _setting(None, str)
    threads: int | None = _setting(None, _whole(1, 1024))  # None: the CPU quota
    instances: int = _setting(1, _whole(1, 64))
    workers: int | None = _setting(None, _whole(1, 64))  # None: by the CPU quota and the device
    speed_ups: tuple[str, ...] = _setting(("default",), _names)
    max_queue: int = _setting(128, _whole(1, 100_000))
    max_body_mb: int = _setting(64, _whole(1, 4096))
    buffer_mb: int = _setting(512, _whole(1, 1_000_000))
    decode_memory_mb: int = _setting(1024, _whole(1, 1_000_000))
    # Pillow itself refuses more than this.
    max_pixels: int = _setting(DEFAULT_LIMITS.pixels, _whole(1, 178_000_000))
    max_aspect_ratio: int = _setting(DEFAULT_LIMITS.aspect_ratio, _whole(1, 100_000))
    upload_timeout: int = _setting(10, _whole(1, 3600))
    inference_timeout: int = _setting(120, _whole(1, 86_400))
    drain_timeout: int = _setting(45, _whole(1, 86_400))
    log_level: str = _setting("info", _choice("debug", "info", "warning", "error"))
    log_format: str = _setting("auto", _choice("auto", "json", "text"))

    @property
    def limits(self) -> Limits:
        return Limits(self.max_pixels, self.max_aspect_ratio)

    @property
    def max_body(self) -> int:
        return min(self.max_body_mb, self.buffer_mb) * MIB

    def threads_per_instance(self, threads: int) -> int:
        return max(1, threads // self.instances)

    @classmethod
    def variables(cls) -> list[str]:
        return [f"TORCHCRATE_{setting.name.upper()}" for setting in fields(cls)]

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> Self:
        """An empty variable counts as unset. All mistakes are reported together."""
        values, problems = {}, []
        for setting, variable in zip(fields(cls), cls.variables(), strict=True):
            text = environment.get(variable, "").strip()
            # A Kubernetes Service named torchcrate sets TORCHCRATE_PORT=tcp://... in every pod near it.
            if not text or (setting.name.endswith("port") and text.startswith("tcp://")):
                continue
            try:
                values[setting.name] = setting.metadata["parse"](text)
            except ValueError as error:
                problems.append(f"{variable}={text!r}: {error}" if setting.repr else f"{variable}: {error}")
        if problems:
            raise ConfigError("\n".join(problems))
        return cls(**values)
