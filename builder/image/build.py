"""From a model folder to an untagged image, doing only what is not cached."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from torchcrate.builder import cache, progress
from torchcrate.builder.errors import InputError
from torchcrate.builder.image import dockerfile, final_stage, layer_contents
from torchcrate.builder.image.base import inspect, selection
from torchcrate.builder.image.dockerfile import Dockerfile, instructions
from torchcrate.builder.image.engine import archive, records
from torchcrate.builder.image.engine.docker_api import Engine
from torchcrate.builder.image.layers import counted
from torchcrate.builder.image.lockfile import Lock
from torchcrate.builder.image.plan import Plan, make_plan
from torchcrate.builder.image.types import Base, Content, Layer, Wheel
from torchcrate.builder.image.wheels import resolution, user_packages
from torchcrate.builder.image.wheels.cuda import TorchBuild, image_build, index_default, torch_build
from torchcrate.builder.image.wheels.indexes import Indexes, Interpreter
from torchcrate.builder.settings.image import PYTHONS, ImageSettings
from torchcrate.serving import runtimes
from torchcrate.serving.folder import ModelFolder, Target
from torchcrate.serving.runtimes.base import GpuBuild, Runtime


@dataclass(frozen=True)
class Rendered:
    choice: selection.Choice
    plan: Plan
    dockerfile: Dockerfile


@dataclass(frozen=True)
class Built:
    id: str
    base: Base
    wheels: tuple[Wheel, ...]
    content: Content | None


def render(
    folder: ModelFolder,
    settings: ImageSettings,
    choice: selection.Choice,
    engine: Engine | None,
    lock: Lock | None = None,
) -> Rendered:
    engine = engine and engine.targeting(settings.platform)
    if engine and (held := engine.find(choice.reference)):
        install_python = not inspect.has_python(engine, held["Id"])
    else:
        install_python = settings.base_image is not None
    cuda = _cuda(folder, settings)
    plan = make_plan(folder, choice, install_python, cuda, grpc=_has_grpc(folder, settings, lock))
    return Rendered(choice, plan, dockerfile.render(plan, settings.template))


def _cuda(folder: ModelFolder, settings: ImageSettings) -> TorchBuild:
    runtime = runtimes.for_format(folder.info.format, folder.info.runtime)
    return image_build(runtime, folder.info.device, settings.cuda, settings.platform)


def _gpu_build(folder: ModelFolder) -> GpuBuild | None:
    return runtimes.for_format(folder.info.format, folder.info.runtime).build_for(folder.info.device)


def _has_grpc(folder: ModelFolder, settings: ImageSettings, lock: Lock | None) -> bool:
    """A lock file of 0.1.0 pins no gRPC. The base's Python is not known yet, so each pinned one counts."""
    pinned = lock.runtimes if lock else {}
    each = (needs_of(folder, settings, python) for python in PYTHONS)
    return all(
        {*needs.extras} <= {wheel.name for wheel in pinned[str(needs)]}
        for needs in each
        if str(needs) in pinned
    )


def base_stage(engine: Engine, rendered: Rendered, settings: ImageSettings) -> Base:
    """Build the template's `base` stage. One that only names its image needs no build."""
    engine = engine.targeting(settings.platform)
    head, _ = rendered.dockerfile.split()
    lines = instructions(head.text)
    stage_id = str(engine.get(rendered.plan.base)["Id"])
    plain = [f"FROM {rendered.plan.base} AS base"]
    if _has_base_stage(head) and (lines != plain or engine.get(stage_id)["Config"].get("OnBuild")):

        def build_stage() -> str:
            with progress.step("Building the base stage"):
                return engine.build(head.context(), settings.platform, "base", fresh=settings.refresh)

        stage_id = _cached_image(engine, [stage_id, head.key], build_stage, settings.refresh)
    stage = inspect.describe(engine, rendered.choice, stage_id)
    if settings.image_python not in (None, stage.python):
        raise InputError(
            f"IMAGE_PYTHON={settings.image_python}, and the base {stage.name} has Python {stage.python}.",
            "Leave IMAGE_PYTHON out, or name a BASE_IMAGE that has that version.",
        )
    return stage


def usual_needs(runtime: Runtime, device: Target, settings: ImageSettings, python: str) -> resolution.Needs:
    """Of a model that needs only its runtime."""
    packages = layer_contents.with_server((runtime.build_for(device) or runtime).packages, settings.platform)
    return _needs(packages, runtime, device, settings, python)


def needs_of(folder: ModelFolder, settings: ImageSettings, python: str) -> resolution.Needs:
    info = folder.info
    packages = layer_contents.packages_for(info, settings.platform)
    needs = _needs(packages, runtimes.for_format(info.format, info.runtime), info.device, settings, python)
    return replace(needs, requirements=info.requirements, exported_with=user_packages.exported_with(info))


def _needs(
    packages: tuple[str, ...], runtime: Runtime, device: Target, settings: ImageSettings, python: str
) -> resolution.Needs:
    build = image_build(runtime, device, settings.cuda, settings.platform)
    variant = build.variant if "torch" in packages else None
    indexes = Indexes(settings.package_index, settings.torch_index, variant)
    extras = layer_contents.grpc_packages(settings.platform)
    bounds = dict(own.packages) if (own := runtime.build_for(device)) else {}
    return resolution.Needs(packages, Interpreter(settings.platform, python), indexes, extras, bounds=bounds)


def under_lock(folder: ModelFolder, settings: ImageSettings, lock: Lock | None) -> ImageSettings:
    """A lock file that pins the default CUDA build holds on every machine, whichever torch it has."""
    if not lock or settings.cuda or folder.info.device != "gpu" or _gpu_build(folder):
        return settings
    installed = torch_build("gpu", settings.cuda, settings.platform).cuda
    default = settings.model_copy(update={"cuda": index_default()})
    pinned = any(str(needs_of(folder, default, python).runtime) in lock.runtimes for python in PYTHONS)
    if installed == default.cuda or not pinned:
        return settings
    progress.note(
        "The lock file pins CUDA %s. For the installed torch's, set CUDA=%s and run `torchcrate lock`.",
        default.cuda,
        installed,
    )
    return default


def runtime_layers(
    folder: ModelFolder, settings: ImageSettings, lock: Lock | None, stage: tuple[Engine, Base] | None
) -> tuple[tuple[Wheel, ...], tuple[Layer, ...]]:
    needs = needs_of(folder, settings, stage[1].python if stage else settings.base.python_version)
    runtime = lock.runtime(needs.runtime) if lock else resolution.resolve(needs.runtime, settings.refresh)
    chosen = lock.runtime(needs) if lock else user_packages.with_runtime(needs, runtime, settings.refresh)
    stage = stage and (stage[0].targeting(settings.platform), stage[1])
    return chosen, layer_contents.write_layers(folder, chosen, runtime, needs, stage)


def build(
    engine: Engine,
    folder: ModelFolder,
    settings: ImageSettings,
    lock: Lock | None,
    before_load: Callable[[Content], None] | None = None,
) -> Built:
    engine, settings = engine.targeting(settings.platform), under_lock(folder, settings, lock)
    pinned = lock.base(settings.base) if lock else None
    choice = selection.choose(engine, settings.base, pinned, settings.refresh)
    rendered = render(folder, settings, choice, engine, lock)
    stage = base_stage(engine, rendered, settings)
    chosen, layers = runtime_layers(folder, settings, lock, (engine, stage))
    if below := _base_for_direct_path(engine, rendered, stage, settings):
        content = final_stage.assemble(rendered.plan, below, layers)

        def load() -> str:
            if before_load:
                before_load(content)
            return final_stage.load(engine, content, stage.id)

        return Built(_cached_image(engine, content.config, load), stage, chosen, content)

    def build_all() -> str:
        size = sum(layer.size for layer in layers)
        engine.require_space(2 * size)
        with progress.step("Building the Dockerfile in the engine", size) as step:
            return engine.build(counted(rendered.dockerfile.context(layers), step), settings.platform)

    inputs = [stage.id, rendered.dockerfile.key, [layer.diff_id for layer in layers]]
    return Built(_cached_image(engine, inputs, build_all), stage, chosen, None)


def _base_for_direct_path(
    engine: Engine, rendered: Rendered, stage: Base, settings: ImageSettings
) -> Content | None:
    """None where the engine has to build the whole Dockerfile."""
    if settings.builder == "docker":
        return None
    head, last = rendered.dockerfile.split()
    if not final_stage.applies(rendered.plan, last) or not _has_base_stage(head):
        reason = "the template's final stage was edited"
    else:
        try:
            below = archive.saved(engine, stage.id)
            if not (json.loads(below.config).get("config") or {}).get("OnBuild"):
                return below
            reason = "the base stage has ONBUILD instructions"
        except archive.UnreadableArchive as error:
            reason = error.problem
    progress.note("The engine builds the whole Dockerfile, because %s.", reason)
    return None


def _has_base_stage(head: Dockerfile) -> bool:
    return any(line.lower().split()[-2:] == ["as", "base"] for line in instructions(head.text))


def _cached_image(engine: Engine, inputs: object, make: Callable[[], str], fresh: bool = False) -> str:
    key = cache.key_of(inputs, engine.product, engine.has_classic_store, engine.target)

    def existing() -> str | None:
        known = cache.recall("builds", key)
        return str(known) if known and not fresh and engine.find(known) else None

    if image_id := existing():
        return image_id
    # One at a time: the second then finds the runtime's layers in the engine.
    with cache.locked("engine"):
        if not (image_id := existing()):
            image_id = make()
            records.add(image_id)
            cache.remember("builds", key, image_id)
    return image_id
