"""`doctor`: checks of this machine, each with its remedy."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from torchcrate.builder import cache, process
from torchcrate.builder.cli import console
from torchcrate.builder.cli.options import command
from torchcrate.builder.errors import StepError, TorchcrateError
from torchcrate.builder.image.base import selection
from torchcrate.builder.image.base.inspect import EMULATION_REMEDY
from torchcrate.builder.image.engine import containers
from torchcrate.builder.image.engine.docker_api import Engine, connect
from torchcrate.builder.image.wheels.cuda import image_build, minimum_driver
from torchcrate.builder.image.wheels.resolution import installed_version
from torchcrate.builder.progress import human_size
from torchcrate.builder.settings import Settings
from torchcrate.builder.settings.image import BaseSpec, ImageSettings
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.settings.resolve import fields_of
from torchcrate.builder.workflows.image import runtime_of
from torchcrate.serving import runtimes
from torchcrate.serving.runtimes.base import Runtime


@dataclass(frozen=True)
class _Disk:
    """Of a first build: wheels and layers in the cache; the archive and the unpacked layers in the engine."""

    cache: int
    engine: int
    image: str


_TORCH_CUDA = _Disk(9_000_000_000, 10_000_000_000, "CUDA image")
_OWN_CUDA = _Disk(4_500_000_000, 5_500_000_000, "CUDA image without torch")
_CPU = _Disk(2_000_000_000, 3_000_000_000, "cpu image")


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str = ""


@command("image", "model", only=[*fields_of("image"), "device", "format", "runtime"])
def doctor_command(variants: list[Settings], as_json: bool) -> None:
    """Check the engine, the GPU and its driver, and the disk."""
    findings = list(examine(variants))
    rows: list[tuple[str, str, str]] = []
    for finding in findings:
        rows.append((finding.check, finding.status, finding.detail))
        if finding.remedy:
            rows.append(("", "", finding.remedy))
    console.result(console.table(rows), {"checks": [asdict(finding) for finding in findings]}, as_json)
    if failed := [finding.check for finding in findings if finding.status == "failed"]:
        raise StepError(f"This machine is not ready: see {', '.join(failed)} above.")


def examine(variants: Sequence[Settings]) -> Iterator[Finding]:
    """For the variant that needs the most."""
    largest = max(variants, key=lambda variant: _disk_for(variant.model).engine)
    settings = largest.image
    yield Finding(
        "torch", "ok", f"{installed_version('torch')}, torchvision {installed_version('torchvision')}"
    )
    engine = None
    try:
        engine = connect()
        yield Finding(
            "engine", "ok", f"{engine.product} on {engine.platform}, {engine.info['Driver']} storage"
        )
        yield _platform(engine, settings.base)
    except TorchcrateError as error:
        yield Finding("engine", "failed", error.problem, error.remedy)
    # A cpu image has no CUDA, so the GPU is judged for the default image.
    on_gpu = largest.model if largest.model.device == "gpu" else ModelSettings()
    yield from _gpu(engine, settings, runtime_of(on_gpu))
    yield from _disks(engine, _disk_for(largest.model))


def _disk_for(model: ModelSettings) -> _Disk:
    if model.device == "cpu":
        return _CPU
    return _OWN_CUDA if runtime_of(model).gpu_build else _TORCH_CUDA


def _platform(engine: Engine, base: BaseSpec) -> Finding:
    """Run the base, if the engine has it or if only a run can show that emulation works."""
    foreign = engine.platform != base.platform
    engine = engine.targeting(base.platform)
    try:
        choice = selection.choose(engine, base) if foreign else selection.present(engine, base)
        if not engine.find(choice.reference):
            return Finding("platform", "ok", f"{base.platform} is the engine's own")
        outcome = containers.run(
            engine, choice.reference, ["/bin/sh", "-c", "true"], **containers.LOCKED_DOWN
        )
        problem = outcome.status and (outcome.output_tail or f"exit status {outcome.status}")
    except TorchcrateError as error:
        problem = error.problem
    if problem:
        remedy = EMULATION_REMEDY if foreign else "See the engine's log, and try `docker run` by hand."
        return Finding(
            "platform", "failed", f"The engine cannot run a {base.platform} image: {problem}", remedy
        )
    return Finding("platform", "ok", f"ran a {base.platform} container{', emulated' if foreign else ''}")


def _gpu(engine: Engine | None, settings: ImageSettings, runtime: Runtime) -> Iterator[Finding]:
    build = image_build(runtime, "gpu", settings.cuda, settings.platform)
    needs = f"Images need driver {build.minimum_driver} or newer (CUDA {build.cuda})." if build.cuda else ""
    missing: Literal["failed", "warning"] = "failed" if settings.require_gpu else "warning"
    if not shutil.which("nvidia-smi"):
        remedy = (
            f"None is needed to build: checks run on the CPU here, and on the GPU when a pod starts. {needs}"
        )
        yield Finding("gpu", missing, "no NVIDIA driver (nvidia-smi is not on PATH)", remedy)
        return
    query = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
    answer = process.run(query, problem="Cannot ask the driver", check=False)
    driver, _, name = answer.stdout.partition("\n")[0].partition(", ")
    if answer.returncode != 0 or not (major := driver.partition(".")[0]).isdigit():
        said = (answer.stdout + answer.stderr).strip().partition("\n")[0]
        yield Finding("gpu", missing, f"nvidia-smi failed: {said}", "Reinstall the NVIDIA driver, or reboot.")
        return
    if int(major) < (build.minimum_driver or 0):
        older = "FORMAT=torchscript CUDA=12.6" if runtime.gpu_build else "CUDA=12.6"
        yield Finding(
            "gpu", missing, f"{name}, driver {driver}", f"{needs} Upgrade it, or build with {older}."
        )
    else:
        yield Finding("gpu", "ok", f"{name}, driver {driver}")
    yield from _own_builds(name, int(major))
    if engine and not engine.gpu_requests():
        remedy = "Install the NVIDIA Container Toolkit, then run `sudo nvidia-ctk runtime configure`."
        yield Finding("gpu", missing, "the engine offers no GPU to containers", remedy)


def _own_builds(gpu: str, driver: int) -> Iterator[Finding]:
    """A runtime with a GPU build of its own suits other drivers and GPUs than torch does."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = process.run(query, problem="Cannot ask the driver", check=False)
    capability = answer.stdout.partition("\n")[0].strip().replace(".", "")
    for runtime in map(runtimes.named, runtimes.RUNTIMES):
        if not (build := runtime.gpu_build):
            continue
        # Kernels also run on a later minor version of their architecture.
        foreign = capability.isdigit() and not any(
            0 <= int(capability) - built <= int(capability) % 10 for built in build.architectures
        )
        if foreign or driver < minimum_driver(build.cuda):
            images = f"FORMAT={' or '.join(runtime.formats)} DEVICE=gpu"
            needs = f"It needs driver {minimum_driver(build.cuda)} or newer, and runs on {build.gpus}."
            yield Finding("gpu", "warning", f"{images} does not run on this {gpu}", needs)


def _disks(engine: Engine | None, disk: _Disk = _TORCH_CUDA) -> Iterator[Finding]:
    existing = next(path for path in (cache.root(), *cache.root().parents) if path.exists())
    needs: dict[int, tuple[Path, int]] = {existing.stat().st_dev: (existing, disk.cache)}
    if engine and (folder := engine.data_folder):
        path, needed = needs.get(folder.stat().st_dev, (folder, 0))
        needs[folder.stat().st_dev] = (path, needed + disk.engine)
    for path, needed in needs.values():
        free = shutil.disk_usage(path).free
        detail = f"{human_size(free)} free at {path}; a first {disk.image} needs about {human_size(needed)}"
        if free >= needed:
            yield Finding("disk", "ok", detail)
        else:
            otherwise = "move TORCHCRATE_CACHE" if path == existing else "give the engine a larger disk"
            yield Finding("disk", "warning", detail, f"Run `torchcrate clean`, or {otherwise}.")
