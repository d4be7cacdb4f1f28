"""What the Docker SDK lacks for Docker's containerd image store, the default from Docker 29."""

import json
import tomllib
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests
from docker import APIClient
from docker.errors import create_api_error_from_http_exception

# The first API version in which both inspect and save take a platform: Docker 28.1.
PLATFORM_API = "1.49"
_SYSTEM_SOCKETS = ("/run/containerd/containerd.sock", "/var/run/containerd/containerd.sock")
_SYSTEM_CONFIG = Path("/etc/containerd/config.toml")


def get_for(api: APIClient, image: str, action: str, platform: str) -> requests.Response:
    """Inspect (`json`) or save (`get`) one platform's part of an image. Raises the SDK's errors."""
    system, _, architecture = platform.partition("/")
    response = api.get(
        f"{api.base_url}/v{api.api_version}/images/{quote(image, safe='/:')}/{action}",
        params={"platform": json.dumps({"os": system, "architecture": architecture})},
        stream=True,
        timeout=api.timeout,
    )
    try:
        response.raise_for_status()
    except requests.HTTPError as error:
        create_api_error_from_http_exception(error)
    return response


def folder(info: dict[str, Any]) -> str:
    """Where the images lie. Docker does not report the root of a containerd that it did not start."""
    if (info.get("Containerd") or {}).get("Address") not in _SYSTEM_SOCKETS:
        return str(info.get("DockerRootDir") or "")
    try:
        root = tomllib.loads(_SYSTEM_CONFIG.read_text(encoding="utf-8")).get("root")
    except (OSError, ValueError):
        root = None
    return str(root or "/var/lib/containerd")
