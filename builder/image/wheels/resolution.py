"""The image's wheels: resolved once, then kept with their hashes in a folder that `make setup` shares."""

import shutil
import sys
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from threading import Lock

from packaging.utils import canonicalize_name

from torchcrate.builder import cache, parallel, process, progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.image.types import Wheel
from torchcrate.builder.image.wheels.cuda import index_default
from torchcrate.builder.image.wheels.indexes import Indexes, Interpreter, Offer, offers
from torchcrate.builder.installed import version_of

TORCH_PACKAGES = ("torch", "torchvision")
# What torch asks for and runs a saved model without, unless the model folder says otherwise.
OPTIONAL = ("triton", "setuptools", "sympy", "networkx", "jinja2", "fsspec")
_CUDA_DOWNLOAD_BYTES = 1_500_000_000
_TORCH_DOWNLOAD_BYTES = 3_200_000_000
_PARALLEL_DOWNLOADS = 4
# Each layer's thread fetches. Waiting at the cache's lock, it would say that another run holds it.
_fetching = Lock()


@dataclass(frozen=True)
class Needs:
    packages: tuple[str, ...]
    target: Interpreter
    indexes: Indexes
    # Resolved too, but no part of the lock file's key: a lock file that lacks them still holds.
    extras: tuple[str, ...] = ()
    requirements: tuple[str, ...] = ()  # the user's, which `user_packages` resolves
    exported_with: dict[str, str] = field(default_factory=dict)  # their versions
    bounds: dict[str, str] = field(default_factory=dict)  # version specifiers for some of `packages`

    @property
    def runtime(self) -> "Needs":
        return replace(self, requirements=(), exported_with={})

    def __str__(self) -> str:
        variant = f" {self.indexes.variant}" if self.indexes.variant else ""
        runtime = f"{self.target.platform} python{self.target.python}{variant}: {' '.join(self.packages)}"
        return runtime + key_ending(self.requirements)


def key_ending(requirements: Sequence[str]) -> str:
    return "".join(f" + {requirement}" for requirement in requirements)


def installed_version(package: str) -> str | None:
    return (version := version_of(package)) and version.partition("+")[0]


def path_of(wheel: Wheel | Offer) -> Path:
    """Variants get folders of their own, or `torch==2.14.1` would match `2.14.1+cpu` beside it."""
    return cache.folder("wheels") / wheel.version.partition("+")[2] / wheel.file


def resolve(needs: Needs, refresh: bool = False) -> tuple[Wheel, ...]:
    """The same answer each time, until the installed versions change or `refresh` is asked for."""
    needs = replace(needs, packages=tuple(sorted({*needs.packages, *needs.extras})))
    versions = [installed_version(package) for package in needs.packages]
    key = cache.key_of(str(needs), versions, OPTIONAL, *needs.bounds.values())
    with cache.locked("wheels"):
        if not refresh and (known := cache.recall("resolutions", key)):
            return tuple(Wheel(**wheel) for wheel in known)
        with progress.step("Resolving the image's wheels"):
            found = _resolve(needs, refresh)
        wheels = held(found, needs)
        cache.remember("resolutions", key, [asdict(wheel) for wheel in wheels])
    return wheels


def held(found: Sequence[Offer], needs: Needs) -> tuple[Wheel, ...]:
    """The first offer of each package, downloaded. Call it under the lock "wheels"."""
    best = {offer.name: offer for offer in reversed(found)}
    chosen = [best[name] for name in sorted(best)]
    _download([offer for offer in chosen if not _is_here(offer)], needs)
    hashes = parallel.in_parallel(partial(cache.file_sha256, path_of(offer)) for offer in chosen)
    return tuple(Wheel(o.name, o.version, o.file, h) for o, h in zip(chosen, hashes, strict=True))


def fetch(wheels: Iterable[Wheel], needs: Needs) -> None:
    """Have exactly these files here."""
    with _fetching, cache.locked("wheels"):
        parallel.stop_if_cancelled()
        if not (missing := [wheel for wheel in wheels if not _is_here(wheel)]):
            return
        exact = [f"{wheel.name}==={wheel.version}" for wheel in missing]
        by_file = {
            offer.file: offer for offer in offers(exact, needs.target, needs.indexes, dependencies=False)
        }
        if absent := [wheel.file for wheel in missing if wheel.file not in by_file]:
            raise StepError(
                f"The index no longer offers {', '.join(absent)}.",
                "Resolve again with REFRESH=1 (--refresh).",
            )
        _download([replace(by_file[wheel.file], sha256=wheel.sha256) for wheel in missing], needs)


def _is_here(wheel: Wheel | Offer) -> bool:
    if not (path := path_of(wheel)).is_file():
        return False
    return cache.file_sha256(path) == wheel.sha256 if wheel.sha256 else zipfile.is_zipfile(path)


def _resolve(needs: Needs, refresh: bool) -> list[Offer]:
    variant = needs.indexes.variant
    requirements = [
        f"{name}==={installed_version(name)}{f'+{variant}' if variant else ''}"
        if name in TORCH_PACKAGES
        else name + needs.bounds.get(name, "")
        for name in needs.packages
    ]
    without = [name for name in OPTIONAL if name not in needs.packages]
    # The versions that exported and verified the model are the best ones to serve it.
    installed = {
        canonicalize_name(found.name): found.version for found in metadata.distributions() if found.name
    } | {name: version for name in needs.packages if (version := version_of(name))}
    every_pin = {
        name: f"{name}=={version}" for name, version in installed.items() if name not in TORCH_PACKAGES
    }
    own_pins = [pin for name, pin in every_pin.items() if name in needs.packages]
    here = cache.folder("wheels")
    folders = tuple(folder for folder in {here, here / (variant or "")} if folder.is_dir())
    attempts: list[tuple[Indexes, Iterable[str]]] = [
        *([] if refresh else [(Indexes(only_folders=folders), every_pin.values())]),
        (needs.indexes, every_pin.values()),
        (needs.indexes, own_pins),
    ]
    for indexes, pins in attempts:
        with suppress(StepError):
            found = offers(requirements, needs.target, indexes, pins=pins, without=without)
            if not indexes.only_folders or all(map(_is_here, found)):
                return found
    try:
        return offers(requirements, needs.target, needs.indexes, without=without)
    except StepError as error:
        raise _unresolved(error, variant) from error


def _unresolved(error: StepError, variant: str | None) -> StepError:
    if not variant:
        return StepError(error.problem, "Check the network, or name a mirror with PACKAGE_INDEX.")
    alternatives = (
        "use FORMAT=onnx, which needs no torch; or run a DEVICE=gpu image with TORCHCRATE_DEVICE=cpu"
        if variant == "cpu"
        else f"or set CUDA={index_default()} for the default index's build"
    )
    return StepError(
        f"torch's {variant} wheels come from PyTorch's own index, which is out of reach or lacks them. "
        + error.problem,
        f"Name a mirror of that index with TORCH_INDEX; {alternatives}.",
    )


def _download(wanted: Sequence[Offer], needs: Needs) -> None:
    """pip knows the user's proxies, certificates and passwords, and has its own cache of past downloads."""
    if not wanted:
        return
    staging = cache.folder("wheels") / "partial"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    if any(offer.name.startswith("nvidia-cudnn") for offer in wanted):
        size = _TORCH_DOWNLOAD_BYTES if "torch" in needs.packages else _CUDA_DOWNLOAD_BYTES
        cache.require_space(staging, size, "the CUDA wheels")
    command = [
        *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-input", f"--dest={staging}"),
        f"--python-version={needs.target.python}",
        *(f"--platform={tag}" for tag in needs.target.platform_tags),
    ]
    _, for_uv = needs.indexes.for_uv()
    # The addresses of wheels carry no password; pip takes it from the index that they lie under.
    indexes = " ".join(for_uv.get(name, "") for name in ("UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL"))

    def download(share: Sequence[Offer]) -> None:
        process.run(
            [*command, *(offer.url for offer in share)],
            env={"PIP_EXTRA_INDEX_URL": indexes} if indexes.strip() else None,
            problem="Cannot download the image's wheels",
            remedy="Check the network and run the command again.",
        )
        for offer in share:
            if offer.sha256 not in (None, found := cache.file_sha256(staging / offer.file)):
                raise StepError(
                    f"{offer.file} has SHA-256 {found}, and {offer.sha256} was expected.",
                    "Run the command again. If it stays so, the index does not serve the pinned file.",
                )
            path_of(offer).parent.mkdir(exist_ok=True)
            (staging / offer.file).replace(path_of(offer))
            cache.remember_sha256(path_of(offer), found)

    # One pip fetches one file at a time.
    shares = filter(None, (wanted[start::_PARALLEL_DOWNLOADS] for start in range(_PARALLEL_DOWNLOADS)))
    try:
        with progress.step(f"Downloading {len(wanted)} wheels"):
            parallel.in_parallel((partial(download, share) for share in shares), _PARALLEL_DOWNLOADS)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
