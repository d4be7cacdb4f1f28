"""The packages of REQUIREMENTS: resolved with the image's runtime, and installed in the cache."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from torchcrate.builder import cache, process, progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.export.types import Packages
from torchcrate.builder.image.types import Wheel
from torchcrate.builder.image.wheels import resolution
from torchcrate.builder.image.wheels.indexes import Indexes, Interpreter, offers, overrides
from torchcrate.builder.image.wheels.requirements import UnresolvedError, name_of, spelled
from torchcrate.builder.image.wheels.resolution import OPTIONAL, TORCH_PACKAGES, Needs
from torchcrate.serving.folder import INFO_FILE, ModelInfo

_KIND = "packages"
_SERVER_PACKAGES = Path(resolution.__file__).parents[3] / "serving" / "requirements.txt"


def with_runtime(needs: Needs, runtime: Sequence[Wheel], refresh: bool = False) -> tuple[Wheel, ...]:
    """Every wheel of the image. Those of `runtime` stay, unless a requirement rules them out."""
    if not needs.requirements:
        return tuple(runtime)
    key = cache.key_of(str(needs), needs.extras, needs.exported_with, runtime)
    with cache.locked("wheels"):
        if not refresh and (known := cache.recall("resolutions", key)):
            return tuple(Wheel(**wheel) for wheel in known)
        held = {wheel.name: wheel for wheel in runtime}
        preferred = _installed() | {name: wheel.version for name, wheel in held.items()}
        preferred |= needs.exported_with
        own = [
            f"{n}==={held[n].version}" if n in TORCH_PACKAGES else n + needs.bounds.get(n, "")
            for n in (*needs.packages, *needs.extras)
        ]
        with progress.step("Resolving REQUIREMENTS with the image's wheels"):
            # The runtime does without some of what torch asks for, and the user's packages may not.
            alone = _versions(needs.requirements, needs.target, needs.indexes, preferred, TORCH_PACKAGES)
            without = [name for name in OPTIONAL if name not in (*needs.packages, *alone)]
            # Both builds of a package would write the same files.
            without += [name.removesuffix("-gpu") for name in needs.bounds if name.endswith("-gpu")]
            chosen = _versions([*own, *needs.requirements], needs.target, needs.indexes, preferred, without)
            kept = [wheel for wheel in runtime if chosen.get(wheel.name) == wheel.version]
            new = [f"{n}==={v}" for n, v in chosen.items() if n not in {wheel.name for wheel in kept}]
            found = offers(new, needs.target, needs.indexes, dependencies=False) if new else []
        wheels = tuple(sorted([*kept, *resolution.held(found, needs)], key=lambda wheel: wheel.name))
        cache.remember("resolutions", key, [asdict(wheel) for wheel in wheels])
    return wheels


def for_this_machine(
    requirements: tuple[str, ...], indexes: Indexes, preferred: Mapping[str, str], refresh: bool = False
) -> Packages:
    """What this environment lacks goes into the cache. The environment itself is never changed."""
    if not requirements:
        return Packages()
    installed, direct = _installed(), {name_of(text) for text in requirements}
    machine = (sys.version, sys.platform, sys.prefix)
    key = cache.key_of(machine, requirements, installed, preferred)
    if refresh or (chosen := cache.recall("resolutions", key)) is None:
        with progress.step("Resolving REQUIREMENTS"):
            chosen = _versions(requirements, None, indexes, {**installed, **preferred}, TORCH_PACKAGES)
    versions = {name: version for name, version in chosen.items() if name in direct}
    # The second key is the one that `activate` will ask for.
    for each in (key, cache.key_of(machine, requirements, installed, versions)):
        cache.remember("resolutions", each, chosen)
    missing = [f"{name}=={version}" for name, version in chosen.items() if installed.get(name) != version]

    def install(folder: Path) -> None:
        arguments, variables = indexes.for_uv()
        command = [
            *(find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", *arguments),
            # With bytecode, so that importing them leaves the cache's entry as it is.
            *("--compile-bytecode", "--link-mode=copy", f"--python={sys.executable}"),
            *(f"--directory={folder}", f"--target={folder}", *missing),
        ]
        with progress.step("Installing REQUIREMENTS into the cache"):
            process.run(
                command, env=variables, problem="Cannot install REQUIREMENTS", remedy="Check the network."
            )

    path = cache.entry(_KIND, cache.key_of(machine, missing), install) if missing else None
    return Packages(requirements, versions, path)


def activate(info: ModelInfo) -> None:
    """For a command that runs a model folder in its own process. It starts again, with the packages first.

    They may replace some that it has imported already, such as NumPy.
    """
    ours = (cache.root() / _KIND).resolve()
    if any(Path(entry).parent.resolve() == ours for entry in sys.path):
        return
    requirements = tuple(spelled(text, INFO_FILE) for text in info.requirements)
    if environment := for_this_machine(requirements, Indexes(), exported_with(info)).environment:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | environment)


def exported_with(info: ModelInfo) -> dict[str, str]:
    """The versions of the user's packages that made the stored answer."""
    names = {name_of(text) for text in info.requirements} - {*TORCH_PACKAGES}
    return {name: version for name, version in info.versions.items() if name in names}


def _installed() -> dict[str, str]:
    found = reversed(
        [package for package in metadata.distributions() if package.name]
    )  # the first one counts
    return {canonicalize_name(package.name): package.version for package in found}


def _bounds() -> list[str]:
    """The versions of its packages that torchcrate's server works with."""
    served = {name_of(line) for line in _SERVER_PACKAGES.read_text().splitlines()}
    declared = map(Requirement, metadata.requires("torchcrate") or ())
    return [f"{each.name}{each.specifier}" for each in declared if canonicalize_name(each.name) in served]


def _versions(
    requirements: Sequence[str],
    target: Interpreter | None,
    indexes: Indexes,
    preferred: Mapping[str, str],
    without: Iterable[str],
) -> dict[str, str]:
    """Without a `target`, for this machine. `without` drops packages and their needs."""
    arguments, variables = indexes.for_uv()
    with tempfile.TemporaryDirectory(prefix="torchcrate-") as scratch:
        # uv keeps the versions that it finds in its output file, where it can.
        (chosen := Path(scratch, "chosen.txt")).write_text("\n".join(map("==".join, preferred.items())))
        Path(scratch, "bounds.txt").write_text("\n".join(_bounds()))
        Path(scratch, "without.txt").write_text(overrides(without))
        command = [
            *(
                find_uv_bin(),
                "pip",
                "compile",
                "-",
                "--quiet",
                "--only-binary=:all:",
                f"--directory={scratch}",
            ),
            *("--output-file=chosen.txt", "--constraints=bounds.txt", "--overrides=without.txt"),
            *(f"--python={sys.executable}", *(target.for_uv() if target else ()), *arguments),
        ]
        problem = "Cannot resolve REQUIREMENTS together with the runtime's packages"
        try:
            process.run(command, stdin="\n".join(requirements), env=variables, problem=problem)
        except StepError as error:
            raise UnresolvedError(error.problem) from error
        return dict(re.findall(r"(?m)^([\w.-]+)===?([^\s;]+)", chosen.read_text()))
