"""Finding out what an image holds, by running it once."""

import re
from typing import Any

from torchcrate.builder import cache
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.image.base.selection import Choice
from torchcrate.builder.image.engine import containers
from torchcrate.builder.image.engine.docker_api import Engine
from torchcrate.builder.image.types import Base, SystemPackage
from torchcrate.builder.image.wheels.indexes import GLIBC_MINOR
from torchcrate.builder.settings.image import PYTHONS

_SCRIPT = r"""
echo "python $(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)"
echo "libc $(getconf GNU_LIBC_VERSION 2>/dev/null)"
[ -r /etc/os-release ] && . /etc/os-release
echo "distribution $ID-$VERSION_ID"
dpkg-query --show --showformat '${db:Status-Status} ${Package} ${Version} ${Architecture}\n' 2>/dev/null ||
    rpm --query --all --queryformat 'installed %{NAME} %{VERSION}-%{RELEASE} %{ARCH}\n' 2>/dev/null || true
"""
EMULATION_REMEDY = (
    "For another platform than its own, the engine needs emulation: turn on Rosetta in Docker Desktop, "
    "or run `sudo apt-get install qemu-user-static`."
)


def _contents(engine: Engine, image_id: str) -> dict[str, Any]:
    key = cache.key_of(image_id, engine.target, _SCRIPT)
    if known := cache.recall("probes", key):
        return dict(known)
    try:
        outcome = containers.run(engine, image_id, ["/bin/sh", "-c", _SCRIPT])
    except containers.StartError as error:
        outcome = containers.Outcome(1, "", error.problem)
    if outcome.status != 0:
        foreign = "exec format error" in outcome.stderr
        raise StepError(
            f"The base does not run: {outcome.last_words}",
            EMULATION_REMEDY
            if foreign
            else "Check the engine with `torchcrate doctor`. A base needs /bin/sh.",
        )
    lines = [line.partition(" ")[::2] for line in outcome.stdout.splitlines()]
    found: dict[str, Any] = dict(lines)
    found["installed"] = sorted(rest.split() for word, rest in lines if word == "installed")
    cache.remember("probes", key, found)
    return found


def has_python(engine: Engine, image_id: str) -> bool:
    return bool(_contents(engine, image_id)["python"])


def describe(engine: Engine, choice: Choice, stage_id: str) -> Base:
    """The built `base` stage, if the runtime can live in it."""
    found = _contents(engine, stage_id)
    remedy = "Use a base such as python:3.12-slim or nvidia/cuda:13.0.3-base-ubuntu24.04."
    glibc = re.fullmatch(r"glibc 2\.(\d+).*", found["libc"])
    if not glibc or int(glibc[1]) < GLIBC_MINOR:
        has = found["libc"] or "no glibc"
        raise InputError(
            f"BASE_IMAGE={choice.name} has {has}; the wheels need glibc 2.{GLIBC_MINOR}.", remedy
        )
    if found["python"] not in PYTHONS:
        has = f"Python {found['python']}" if found["python"] else "no python3"
        raise InputError(
            f"BASE_IMAGE={choice.name} has {has}; the runtime needs {', '.join(PYTHONS)}.", remedy
        )
    packages = tuple(SystemPackage(*package) for package in found["installed"])
    return Base(
        choice.name, choice.digest, choice.origin, stage_id, found["python"], found["distribution"], packages
    )
