"""Choosing the image after FROM. Once chosen, it stays until the user refreshes it."""

import sys
from dataclasses import asdict, dataclass, replace
from typing import Any

from torchcrate.builder import cache, progress
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.image.base.bootstrap import bootstrap
from torchcrate.builder.image.engine import records
from torchcrate.builder.image.engine.archive import docker_archive
from torchcrate.builder.image.engine.docker_api import Engine, EngineUnreachable, labels_of, platform_of
from torchcrate.builder.image.metadata import BASE_LABEL
from torchcrate.builder.reference import Reference
from torchcrate.builder.settings.image import ImageSettings

KEPT_REPOSITORY = "torchcrate-base"


@dataclass(frozen=True)
class Choice:
    name: str
    origin: str  # "pulled", "local", "bootstrapped", or "unresolved" where no engine was asked
    digest: str | None = None
    layers: str | None = None  # a hash of the layers: unlike an image ID, the same in every engine

    @property
    def reference(self) -> str:
        return str(replace(Reference.parse(self.name), digest=self.digest)) if self.digest else self.name

    def check(self) -> None:
        """For a choice that was read from a file, and will stand in a Dockerfile. Raises ValueError."""
        Reference.parse(self.reference)


def python_version(settings: ImageSettings) -> str:
    """This Python's version by default, so that the host and the image share their wheels."""
    return settings.image_python or f"{sys.version_info.major}.{sys.version_info.minor}"


def wanted(settings: ImageSettings) -> str:
    return settings.base_image or f"python:{python_version(settings)}-slim"


def _kept(settings: ImageSettings) -> Reference:
    """The default base's tag in the engine, which outlives the cache."""
    architecture = settings.platform.removeprefix("linux/")
    return Reference(None, KEPT_REPOSITORY, f"{python_version(settings)}-{architecture}")


def _keep(engine: Engine, image_id: str, settings: ImageSettings) -> None:
    records.add(image_id, str(_kept(settings)))
    engine.tag(image_id, _kept(settings))


def _key(settings: ImageSettings) -> str:
    return cache.key_of(wanted(settings), settings.base_image is None, settings.platform)


def _remembered(settings: ImageSettings) -> Choice | None:
    known = cache.recall("choices", _key(settings))
    return Choice(**known) if known else None


def _describe(engine: Engine, name: str, settings: ImageSettings) -> Choice | None:
    """What the engine holds under `name`, if that is for the right platform."""
    image = engine.targeting(settings.platform).find(name)
    if image is None or platform_of(image) != settings.platform:
        return None
    layers = cache.key_of(image["RootFS"]["Layers"])
    digest = Reference.parse(name).digest
    if (
        not digest
        and (listed := _digest(image, wanted(settings)))
        and _is_published(engine, settings, listed)
    ):
        digest = listed
    if labels_of(image).get(BASE_LABEL) == "bootstrapped":
        return Choice(settings.base_image or name, "bootstrapped", digest, layers)
    return (
        Choice(wanted(settings), "pulled", digest, layers) if digest else Choice(name, "local", None, layers)
    )


def _digest(image: dict[str, Any], name: str) -> str | None:
    def short(text: str) -> str:
        return Reference.parse(text).name.removeprefix("docker.io/").removeprefix("library/")

    digests = [
        text for text in image.get("RepoDigests") or [] if "<none>" not in text and short(text) == short(name)
    ]
    return Reference.parse(digests[0]).digest if digests else None


def _published_key(settings: ImageSettings, digest: str) -> str:
    return cache.key_of("published", wanted(settings), digest)


def _is_published(engine: Engine, settings: ImageSettings, digest: str, ask_again: bool = False) -> bool:
    """The containerd store gives a digest also to an image that was built or loaded here.

    So its registry is asked, once: a warm build needs no network.
    """
    name = settings.base_image
    if not name or Reference.parse(name).digest or not engine.has_containerd_store:
        return True
    known = cache.recall("choices", key := _published_key(settings, digest))
    if known is None or (ask_again and not known["published"]):
        known = {"published": engine.in_registry(f"{Reference.parse(name).name}@{digest}")}
        cache.remember("choices", key, known)
    return bool(known["published"])


def look_up_again(engine: Engine, settings: ImageSettings) -> None:
    """A base that was in no registry may have been pushed or pulled since."""
    image = engine.find(settings.base_image) if settings.base_image else None
    if image and (digest := _digest(image, wanted(settings))):
        _is_published(engine, settings, digest, ask_again=True)


def present(engine: Engine | None, settings: ImageSettings, pinned: Choice | None = None) -> Choice:
    """The base as far as it is known without fetching anything."""
    held = engine and _describe(engine, settings.base_image or str(_kept(settings)), settings)
    return pinned or held or _remembered(settings) or Choice(wanted(settings), "unresolved")


def choose(
    engine: Engine, settings: ImageSettings, pinned: Choice | None = None, refresh: bool = False
) -> Choice:
    """The base, in the engine. `pinned` comes from the lock file."""
    with cache.locked("base"):
        known = present(engine, settings, pinned)
        if known.origin == "unresolved" or (refresh and not pinned):
            choice = _fetch(engine, settings, known)
        else:
            choice = _restore(engine, settings, known, pinned is not None)
        if not pinned and choice != _remembered(settings):
            cache.remember("choices", _key(settings), asdict(choice))
    return choice


def pull(engine: Engine, settings: ImageSettings, name: str, keep: bool = True) -> Choice:
    with progress.step(f"Pulling {name}"):
        engine.pull(Reference.parse(name), settings.platform)
    if digest := Reference.parse(name).digest or _digest(engine.get(name), name):
        cache.remember("choices", _published_key(settings, digest), {"published": True})
    if (choice := _describe(engine, name, settings)) is None:
        # Before Docker 28.1, the containerd store describes only its own platform's part of an image.
        raise InputError(
            f"The engine's {name} is not an image for {settings.platform}.",
            f"Check BASE_IMAGE and PLATFORM. If it was pulled for two platforms, run `docker rmi {name}`.",
        )
    if keep and not settings.base_image:
        _keep(engine, engine.get(name)["Id"], settings)
    return choice


def _fetch(engine: Engine, settings: ImageSettings, known: Choice) -> Choice:
    try:
        return pull(engine, settings, wanted(settings))
    except EngineUnreachable:
        raise
    except StepError as error:
        if settings.base_image and known.layers and not known.digest:
            return _restore(engine, settings, known)
        if settings.base_image or known.origin == "pulled":
            raise StepError(
                error.problem, "Check BASE_IMAGE, PLATFORM, the network and your `docker login`."
            ) from error
        progress.warn(
            "%s\nUsing a base bootstrapped from the distribution's packages instead.", error.problem
        )
    return _load_bootstrapped(engine, settings, refresh=known.origin == "bootstrapped")


def _load_bootstrapped(engine: Engine, settings: ImageSettings, refresh: bool = False) -> Choice:
    content = bootstrap(settings.platform, refresh=refresh)
    _keep(engine, engine.load(docker_archive(content)), settings)
    return present(engine, settings)


def _restore(engine: Engine, settings: ImageSettings, known: Choice, pinned: bool = False) -> Choice:
    """Get the same base back if the engine lost it. Nothing falls back here."""
    held = _describe(engine, known.reference, settings)
    if held is None and known.digest:
        try:
            # One project's pin must not become the machine's default.
            held = pull(engine, settings, known.reference, keep=not pinned)
        except StepError as error:
            remedy = "This base was chosen earlier. Try again, or choose anew with REFRESH=1 (--refresh)."
            raise StepError(error.problem, remedy) from error
    elif held is None and settings.base_image:
        held = _fetch(engine, settings, Choice(known.name, "unresolved"))
    elif held is None:
        held = _describe(engine, str(_kept(settings)), settings) or _load_bootstrapped(engine, settings)
    if pinned and held.layers != known.layers:
        raise StepError(
            f"The base {known.name} is not the one in the lock file, and no registry is known to hold that.",
            "Run `torchcrate lock --refresh`. To share a base between machines, push it and set BASE_IMAGE.",
        )
    return known if known.digest else held
