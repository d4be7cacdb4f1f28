"""Asking package indexes, with uv, which wheels another platform and Python would install."""

import ast
import os
import re
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.utils import parse_wheel_filename
from packaging.version import Version
from uv import find_uv_bin

from torchcrate.builder import process
from torchcrate.builder.errors import StepError

# The oldest glibc that PyTorch's wheels run on, and so the newest that any wheel here may need.
GLIBC_MINOR = 28
MACHINES = {"linux/amd64": "x86_64", "linux/arm64": "aarch64"}
# OpenVINO asks for it, and runs without it. It goes into no image or lock file, whatever asks for it.
_NEVER = ("openvino-telemetry",)


@dataclass(frozen=True)
class Interpreter:
    """The Python that the wheels are for."""

    platform: str
    python: str

    @property
    def platform_tags(self) -> list[str]:
        series = [*(f"_2_{minor}" for minor in range(GLIBC_MINOR, 4, -1)), "2014", "2010", "1"]
        return [f"manylinux{name}_{MACHINES[self.platform]}" for name in series]

    @cached_property
    def _ranks(self) -> dict[tags.Tag, int]:
        version, abi = Version(self.python).release, f"cp{self.python.replace('.', '')}"
        ordered = [
            *tags.cpython_tags(version, [abi], self.platform_tags),
            *tags.compatible_tags(version, abi, self.platform_tags),
        ]
        return {tag: rank for rank, tag in reversed(list(enumerate(ordered)))}

    def for_uv(self) -> tuple[str, str]:
        platform = f"{MACHINES[self.platform]}-manylinux_2_{GLIBC_MINOR}"
        return f"--python-version={self.python}", f"--python-platform={platform}"

    def preference(self, wheel_file: str) -> int | None:
        """Lower is better; None if the wheel does not fit."""
        fitting = parse_wheel_filename(wheel_file)[3] & self._ranks.keys()
        return min((self._ranks[tag] for tag in fitting), default=None)


@dataclass(frozen=True)
class Offer:
    """A wheel that an index or folder has."""

    name: str
    version: str
    file: str
    url: str
    sha256: str | None


@dataclass(frozen=True)
class Indexes:
    """`variant` adds that part of PyTorch's index, or of its mirror `torch_index`."""

    package_index: str | None = None
    torch_index: str | None = None
    variant: str | None = None
    only_folders: tuple[Path, ...] = ()

    def for_uv(self) -> tuple[list[str], dict[str, str]]:
        """Arguments and variables. Addresses go into variables, since they may hold passwords."""
        if self.only_folders:
            return ["--offline", "--no-index", *(f"--find-links={path}" for path in self.only_folders)], {}
        pip = {} if self.package_index else _pip_settings()
        extra = pip.get("extra-index-url", "").split()
        arguments = ["--index-strategy=unsafe-best-match"]
        if self.variant and self.torch_index:
            extra.insert(0, f"{self.torch_index.rstrip('/')}/{self.variant}")
        elif self.variant:
            arguments.append(f"--torch-backend={self.variant}")
        from_pip = {
            "UV_DEFAULT_INDEX": pip.get("index-url"),
            "UV_FIND_LINKS": ",".join(pip.get("find-links", "").split()),
            "SSL_CERT_FILE": pip.get("cert"),
            "SSL_CLIENT_CERT": pip.get("client-cert"),
            "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", "").split()),
            "HTTPS_PROXY": pip.get("proxy"),
            "HTTP_PROXY": pip.get("proxy"),
            "UV_SYSTEM_CERTS": "true",
        }
        variables = {name: value for name, value in from_pip.items() if value and name not in os.environ}
        if extra:
            variables["UV_EXTRA_INDEX_URL"] = " ".join(
                [*extra, *os.environ.get("UV_EXTRA_INDEX_URL", "").split()]
            )
        if self.package_index:
            variables["UV_DEFAULT_INDEX"] = self.package_index
        return arguments, variables


@cache
def _pip_settings() -> dict[str, str]:
    """uv does not read pip's configuration, and that is where most machines name their mirror."""
    listed = process.run(
        [sys.executable, "-m", "pip", "config", "list"], problem="Cannot read pip's settings"
    )
    found = dict(line.split("=", 1) for line in listed.stdout.splitlines() if "=" in line)
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "download.", ":env:.")
        for key, value in found.items()
        if key.startswith(section)
    }


def overrides(without: Iterable[str]) -> str:
    """A file for uv's --overrides that drops these packages and their needs."""
    return "\n".join(f"{name}; sys_platform == 'none'" for name in (*without, *_NEVER))


def offers(
    requirements: Sequence[str],
    target: Interpreter,
    indexes: Indexes,
    *,
    pins: Iterable[str] = (),
    without: Iterable[str] = (),
    dependencies: bool = True,
) -> list[Offer]:
    """Every fitting wheel of the resolved versions, best first. `without` drops packages and their needs."""
    arguments, variables = indexes.for_uv()
    with tempfile.TemporaryDirectory(prefix="torchcrate-") as scratch:
        Path(scratch, "pins.txt").write_text("\n".join(pins))
        Path(scratch, "without.txt").write_text(overrides(without))
        command = [
            *(find_uv_bin(), "pip", "compile", "-", "--quiet", "--only-binary=:all:"),
            # For a pylock, uv would hash gigabytes of local wheels.
            *([] if indexes.only_folders else ["--format=pylock.toml"]),
            *(f"--directory={scratch}", "--constraints=pins.txt", "--overrides=without.txt"),
            *(f"--python={sys.executable}", *target.for_uv()),
            *([] if dependencies else ["--no-deps"]),
            *arguments,
        ]
        resolved = process.run(
            command, stdin="\n".join(requirements), env=variables, problem="Cannot resolve the image's wheels"
        )
        if indexes.only_folders:
            packages = _in_folders(resolved.stdout, indexes.only_folders)
        else:
            packages = _in_pylock(resolved.stdout, Path(scratch))
    found = []
    for name, candidates in packages.items():
        ranked = [(rank, o.file, o) for o in candidates if (rank := target.preference(o.file)) is not None]
        if not ranked:
            raise StepError(f"{name} has no wheel for Python {target.python} on {target.platform}.")
        found += [offer for *_, offer in sorted(ranked, key=lambda item: item[:2])]
    return found


def _in_pylock(text: str, folder: Path) -> dict[str, list[Offer]]:
    def offer(package: dict[str, Any], wheel: dict[str, Any]) -> Offer:
        url = wheel.get("url") or (folder / wheel["path"]).resolve().as_uri()
        file = unquote(urlsplit(url).path).rpartition("/")[2]
        return Offer(package["name"], package["version"], file, url, wheel.get("hashes", {}).get("sha256"))

    return {
        package["name"]: [offer(package, wheel) for wheel in package.get("wheels", [])]
        for package in tomllib.loads(text).get("packages", [])
    }


def _in_folders(requirements: str, folders: Iterable[Path]) -> dict[str, list[Offer]]:
    files = [(file, *parse_wheel_filename(file.name)[:2]) for at in folders for file in at.glob("*.whl")]
    return {
        wanted: [
            Offer(wanted, version, file.name, file.as_uri(), None)
            for file, name, held in files
            if (name, held) == (wanted, Version(version))
        ]
        for wanted, version in re.findall(r"(?m)^([\w.-]+)===?([^\s;]+)", requirements)
    }
