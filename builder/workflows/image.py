"""From settings to a tagged image: export, build, smoke test, tag. Each skips what is cached."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.export import out_dir
from torchcrate.builder.export.types import Export, default_tag
from torchcrate.builder.image import build, build_context, dockerfile, smoke, usual_runtime
from torchcrate.builder.image.base import selection
from torchcrate.builder.image.engine import containers, records
from torchcrate.builder.image.engine.docker_api import connect, connect_if_running, labels_of
from torchcrate.builder.image.lockfile import Lock
from torchcrate.builder.image.metadata import ModelFacts
from torchcrate.builder.image.types import Content, Image, SmokeResult
from torchcrate.builder.image.wheels import requirements
from torchcrate.builder.image.wheels.cuda import image_build
from torchcrate.builder.reference import Reference, parse_given, repository_name
from torchcrate.builder.settings import Settings
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.workflows import report
from torchcrate.builder.workflows.export import inputs_of, publish_export, verified_export
from torchcrate.serving import runtimes
from torchcrate.serving.runtimes.base import Runtime

# Told of an image whose layers are ready, before the engine loads it and the smoke test runs.
BeforeLoad = Callable[[Export, Reference, Content], None]


def image_reference(settings: Settings, exported: Export) -> Reference:
    info = exported.folder.info
    name = "/".join(filter(None, [settings.image.registry, repository_name(info.name)]))
    return replace(Reference.parse(name), tag=settings.image.tag or default_tag(info))


def runtime_of(model: ModelSettings) -> Runtime:
    return runtimes.named(model.runtime) if model.runtime else runtimes.for_format(model.format)


def check_image_settings(settings: Settings) -> None:
    """Refuse what cannot work, before any slow step."""
    model = settings.model
    image_build(runtime_of(model), model.device, settings.image.cuda, settings.image.platform)
    if settings.image.template:
        dockerfile.parse(settings.image.template)
    if settings.image.require_gpu and settings.model.device == "cpu":
        raise InputError("REQUIRE_GPU has no use with DEVICE=cpu.", "Leave out one of the two.")


def export_for_image(settings: Settings) -> Export:
    """The verified export. A gpu image's large layers are written meanwhile."""
    export = partial(verified_export, settings)
    if settings.model.device != "gpu":
        return export()
    lock = Lock.read(settings.output.lock_file)
    return usual_runtime.beside(export, runtime_of(settings.model), settings.image, lock)


def make_image(
    settings: Settings, exported: Export | None = None, before_load: BeforeLoad | None = None
) -> Image:
    """The tag and OUT_DIR change only once the smoke test has passed."""
    check_image_settings(settings)
    # Bad input is named before a missing engine.
    exported = exported or export_for_image(settings)
    out_dir.check_folder(settings.output.out_dir, exported, inputs_of(settings))
    engine = connect()
    containers.remove_abandoned(engine)
    device = exported.folder.info.device
    if settings.image.require_gpu:
        smoke.refuse_without_gpu(engine, device)
    reference, lock = image_reference(settings, exported), Lock.read(settings.output.lock_file)
    on_content = partial(before_load, exported, reference) if before_load else None
    with requirements.blamed(settings.model.requirements):
        built = build.build(engine, exported.folder, settings.image, lock, on_content)
    verdict = smoke.smoke_test(engine, built.id, device, reuse=True)
    verdict = smoke.require_gpu(verdict) if settings.image.require_gpu else verdict
    if not verdict.passed:
        raise StepError(
            f"The smoke test failed: {verdict.reason}",
            f"{reference} is unchanged. To look inside: docker run --rm -it {built.id[7:19]} sh",
        )
    held = engine.get(built.id)
    size = sum(layer.size for layer in built.content.layers) if built.content else held["Size"]
    made = Image(
        reference, built.id, size, labels_of(held), exported, built.base, built.wheels, built.content, verdict
    )
    details = report.details(settings, exported, made)
    out_dir.publish(settings.output.out_dir, exported, details, inputs_of(settings))
    records.add(built.id, str(reference))
    engine.tag(built.id, reference)
    return made


def render_dockerfile(settings: Settings, context: Path | None = None) -> tuple[Export, str]:
    """The Dockerfile. An engine is asked about the base if there is one, but none is needed."""
    check_image_settings(settings)
    if context:
        build_context.check(context, inputs_of(settings))
    exported = publish_export(settings)
    engine = connect_if_running()
    lock = Lock.read(settings.output.lock_file)
    settings = replace(settings, image=build.under_lock(exported.folder, settings.image, lock))
    pinned = lock.base(settings.image.base) if lock else None
    if context and engine:
        choice = selection.choose(engine, settings.image.base, pinned, settings.image.refresh)
    else:
        choice = selection.present(engine, settings.image.base, pinned)
    rendered = build.render(exported.folder, settings.image, choice, engine, lock)
    if context:
        stage = (engine, build.base_stage(engine, rendered, settings.image)) if engine else None
        if not stage:
            progress.warn(
                "With no engine to run the base, the context has no bytecode, so its image starts slowly. "
                "Its wheels are for Python %s (IMAGE_PYTHON), which the base must have.",
                settings.image.base.python_version,
            )
        with requirements.blamed(settings.model.requirements):
            _, layers = build.runtime_layers(exported.folder, settings.image, lock, stage)
        with progress.step(f"Writing the build context to {context}"):
            build_context.write(rendered.dockerfile, layers, context, inputs_of(settings))
    return exported, rendered.dockerfile.text


def check_image(name: str, require_gpu: bool = False) -> tuple[ModelFacts, SmokeResult]:
    """Run an existing image's self-check."""
    parse_given(name)
    engine = connect()
    containers.remove_abandoned(engine)
    if (held := engine.find(name)) is None:
        raise InputError(f"The engine has no image {name}.", f"Check the name, or run `docker pull {name}`.")
    facts = ModelFacts.from_labels(labels_of(held), name)
    verdict = smoke.smoke_test(engine, held["Id"], facts.device)
    return facts, smoke.require_gpu(verdict) if require_gpu else verdict
