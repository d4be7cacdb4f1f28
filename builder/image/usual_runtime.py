"""Writing the runtime's layers while the model is exported, which leaves all cores but one idle.

Which packages a model needs is known only afterwards, so these are the layers for one that needs nothing
special. They are cached by content: a model that needs more still finds those of CUDA and torch.
"""

from collections.abc import Callable
from threading import Event
from typing import TypeVar

from torchcrate.builder import parallel, progress
from torchcrate.builder.errors import TorchcrateError
from torchcrate.builder.image import build, layer_contents
from torchcrate.builder.image.base import inspect, selection
from torchcrate.builder.image.engine.docker_api import connect
from torchcrate.builder.image.lockfile import Lock
from torchcrate.builder.image.wheels import resolution
from torchcrate.builder.settings.image import ImageSettings
from torchcrate.serving.runtimes.base import Runtime

T = TypeVar("T")

# A cached export, or a refusal of the settings, is over before this.
_DELAY_SECONDS = 2


def beside(export: Callable[[], T], runtime: Runtime, settings: ImageSettings, lock: Lock | None) -> T:
    """For a gpu image. A failure of `export` ends the writing."""
    exported = Event()

    def write() -> None:
        try:
            if not exported.wait(_DELAY_SECONDS):
                _write(runtime, settings, lock)
        except (TorchcrateError, OSError) as error:
            # If it matters, the build meets it again and reports it.
            progress.log.debug("%s", error)

    with parallel.in_background(write):
        try:
            return export()
        finally:
            exported.set()


def _write(runtime: Runtime, settings: ImageSettings, lock: Lock | None) -> None:
    engine = connect().targeting(settings.platform)
    if settings.refresh or (settings.require_gpu and not engine.gpu_requests()):
        return
    choice = selection.present(engine, settings.base, lock.base(settings.base) if lock else None)
    # Fetching the base or building its stage cannot be called off, so those wait for the export.
    held = None if settings.template else engine.find(choice.reference)
    base = inspect.describe(engine, choice, held["Id"]) if held else None
    python = base.python if base else settings.base.python_version
    needs = build.usual_needs(runtime, "gpu", settings, python)
    wheels = lock.runtime(needs) if lock else resolution.resolve(needs)
    jobs = layer_contents.runtime_jobs(runtime, "gpu", wheels, needs, (engine, base) if base else None)
    parallel.in_parallel(job for name, job in jobs.items() if base or name != "bytecode")
