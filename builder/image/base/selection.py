"""Choosing the image after FROM. Once chosen, it stays until the user refreshes it."""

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
from torchcrate.builder.settings.image import BaseSpec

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


def _kept(spec: BaseSpec) -> Reference:
    """The default base's tag in the engine, which outlives the cache."""
    architecture = spec.platform.removeprefix("linux/")
    return Reference(None, KEPT_REPOSITORY, f"{spec.python_version}-{architecture}")


def _keep(engine: Engine, image_id: str, spec: BaseSpec) -> None:
    records.add(image_id, str(_kept(spec)))
    engine.tag(image_id, _kept(spec))


def _key(spec: BaseSpec) -> str:
    return cache.key_of(spec.name, spec.base_image is None, spec.platform)


def _remembered(spec: BaseSpec) -> Choice | None:
    known = cache.recall("choices", _key(spec))
    return Choice(**known) if known else None


def _describe(engine: Engine, name: str, spec: BaseSpec) -> Choice | None:
    """What the engine holds under `name`, if that is for the right platform."""
    image = engine.targeting(spec.platform).find(name)
    if image is None or platform_of(image) != spec.platform:
        return None
    layers = cache.key_of(image["RootFS"]["Layers"])
    digest = Reference.parse(name).digest
    if not digest and (listed := _digest(image, spec.name)) and _is_published(engine, spec, listed):
        digest = listed
    if labels_of(image).get(BASE_LABEL) == "bootstrapped":
        return Choice(spec.base_image or name, "bootstrapped", digest, layers)
    return Choice(spec.name, "pulled", digest, layers) if digest else Choice(name, "local", None, layers)


def _digest(image: dict[str, Any], name: str) -> str | None:
    def short(text: str) -> str:
        return Reference.parse(text).name.removeprefix("docker.io/").removeprefix("library/")

    digests = [
        text for text in image.get("RepoDigests") or [] if "<none>" not in text and short(text) == short(name)
    ]
    return Reference.parse(digests[0]).digest if digests else None


def _published_key(spec: BaseSpec, digest: str) -> str:
    return cache.key_of("published", spec.name, digest)


def _is_published(engine: Engine, spec: BaseSpec, digest: str, ask_again: bool = False) -> bool:
    """The containerd store gives a digest also to an image that was built or loaded here.

    So its registry is asked, once: a warm build needs no network.
    """
    name = spec.base_image
    if not name or Reference.parse(name).digest or not engine.has_containerd_store:
        return True
    known = cache.recall("choices", key := _published_key(spec, digest))
    if known is None or (ask_again and not known["published"]):
        known = {"published": engine.in_registry(f"{Reference.parse(name).name}@{digest}")}
        cache.remember("choices", key, known)
    return bool(known["published"])


def look_up_again(engine: Engine, spec: BaseSpec) -> None:
    """A base that was in no registry may have been pushed or pulled since."""
    image = engine.find(spec.base_image) if spec.base_image else None
    if image and (digest := _digest(image, spec.name)):
        _is_published(engine, spec, digest, ask_again=True)


def present(engine: Engine | None, spec: BaseSpec, pinned: Choice | None = None) -> Choice:
    """The base as far as it is known without fetching anything."""
    held = engine and _describe(engine, spec.base_image or str(_kept(spec)), spec)
    return pinned or held or _remembered(spec) or Choice(spec.name, "unresolved")


def choose(engine: Engine, spec: BaseSpec, pinned: Choice | None = None, refresh: bool = False) -> Choice:
    """The base, in the engine. `pinned` comes from the lock file."""
    with cache.locked("base"):
        known = present(engine, spec, pinned)
        if known.origin == "unresolved" or (refresh and not pinned):
            choice = _fetch(engine, spec, known)
        else:
            choice = _restore(engine, spec, known, pinned is not None)
        if not pinned and choice != _remembered(spec):
            cache.remember("choices", _key(spec), asdict(choice))
    return choice


def pull(engine: Engine, spec: BaseSpec, name: str, keep: bool = True) -> Choice:
    with progress.step(f"Pulling {name}"):
        engine.pull(Reference.parse(name), spec.platform)
    if digest := Reference.parse(name).digest or _digest(engine.get(name), name):
        cache.remember("choices", _published_key(spec, digest), {"published": True})
    if (choice := _describe(engine, name, spec)) is None:
        # Before Docker 28.1, the containerd store describes only its own platform's part of an image.
        raise InputError(
            f"The engine's {name} is not an image for {spec.platform}.",
            f"Check BASE_IMAGE and PLATFORM. If it was pulled for two platforms, run `docker rmi {name}`.",
        )
    if keep and not spec.base_image:
        _keep(engine, engine.get(name)["Id"], spec)
    return choice


def _fetch(engine: Engine, spec: BaseSpec, known: Choice) -> Choice:
    try:
        return pull(engine, spec, spec.name)
    except EngineUnreachable:
        raise
    except StepError as error:
        if spec.base_image and known.layers and not known.digest:
            return _restore(engine, spec, known)
        if spec.base_image or known.origin == "pulled":
            raise StepError(
                error.problem, "Check BASE_IMAGE, PLATFORM, the network and your `docker login`."
            ) from error
        progress.warn(
            "%s\nUsing a base bootstrapped from the distribution's packages instead.", error.problem
        )
    return _load_bootstrapped(engine, spec, refresh=known.origin == "bootstrapped")


def _load_bootstrapped(engine: Engine, spec: BaseSpec, refresh: bool = False) -> Choice:
    content = bootstrap(spec.platform, refresh=refresh)
    _keep(engine, engine.load(docker_archive(content)), spec)
    return present(engine, spec)


def _restore(engine: Engine, spec: BaseSpec, known: Choice, pinned: bool = False) -> Choice:
    """Get the same base back if the engine lost it. Nothing falls back here."""
    held = _describe(engine, known.reference, spec)
    if held is None and known.digest:
        try:
            # One project's pin must not become the machine's default.
            held = pull(engine, spec, known.reference, keep=not pinned)
        except StepError as error:
            remedy = "This base was chosen earlier. Try again, or choose anew with REFRESH=1 (--refresh)."
            raise StepError(error.problem, remedy) from error
    elif held is None and spec.base_image:
        held = _fetch(engine, spec, Choice(known.name, "unresolved"))
    elif held is None:
        held = _describe(engine, str(_kept(spec)), spec) or _load_bootstrapped(engine, spec)
    if pinned and held.layers != known.layers:
        raise StepError(
            f"The base {known.name} is not the one in the lock file, and no registry is known to hold that.",
            "Run `torchcrate lock --refresh`. To share a base between machines, push it and set BASE_IMAGE.",
        )
    return known if known.digest else held
