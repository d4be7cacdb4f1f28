"""The two ways from a model's name to a verified image in a registry."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from torchcrate.builder import cache
from torchcrate.builder.errors import StepError
from torchcrate.builder.export.cached import CAT

from .processes import TORCHCRATE, PeakMemory, Program, run
from .sandbox import Sandbox

BASELINE = Path(__file__).with_name("baseline")


@dataclass(frozen=True)
class Given:
    """What both start with, untimed. `context` has the baseline's wheels, pip and Dockerfile."""

    base: str
    base_archive: Path
    context: Path
    weights: dict[str, Path]
    best_class: dict[str, int]

    def require_class(self, model: str, index: int) -> None:
        if index != self.best_class[model]:
            raise StepError(f"The image of {model} answers class {index}, not {self.best_class[model]}.")


class HandWritten:
    name = "hand-written"

    def __init__(self, given: Given, sandbox: Sandbox) -> None:
        self._given, self._sandbox = given, sandbox

    def image(self, model: str) -> str:
        given, name = self._given, f"{self._sandbox.registry}/{model}"
        run([sys.executable, BASELINE / "export.py", model, given.weights[model], CAT], given.context)
        options = ("--network=none", f"--build-arg=BASE={given.base}", f"--tag={name}")
        self._sandbox.docker("build", *options, given.context)
        given.require_class(model, int(self._sandbox.docker("run", "--rm", name, "python3", "/check.py")))
        return name

    def push_built(self, model: str) -> str:
        self._sandbox.docker("push", name := f"{self._sandbox.registry}/{model}")
        return name

    def build_and_push(self, model: str) -> str:
        self.image(model)
        return self.push_built(model)


class Torchcrate:
    """Its cache is empty but for the wheels."""

    name = "torchcrate"

    def __init__(self, given: Given, sandbox: Sandbox, *flags: str) -> None:
        self._given, self._sandbox, self._flags = given, sandbox, flags
        self.peak_megabytes = 0.0
        own = sandbox.folder / "cache"
        self._env = {**sandbox.env, "TORCHCRATE_CACHE": str(own), "HF_HUB_OFFLINE": "1"}
        if not own.exists():
            (own / "wheels").mkdir(parents=True)
            for wheel in cache.folder("wheels").glob("*.whl"):
                (own / "wheels" / wheel.name).symlink_to(wheel)

    def image(self, model: str) -> str:
        return self._run("image", model)

    def build_and_push(self, model: str) -> str:
        return self._run("push", model)

    push_built = build_and_push

    def _run(self, verb: str, model: str) -> str:
        command = [*TORCHCRATE, verb, "--json", f"--model={model}", f"--registry={self._sandbox.registry}"]
        with (
            Program([*command, *self._flags], self._sandbox.folder, self._env, grace=10) as program,
            PeakMemory(program, _outside_the_worker) as peak,
        ):
            result = json.loads(program.output())
        self.peak_megabytes = max(self.peak_megabytes, peak.megabytes)
        self._given.require_class(model, result["smoke"]["prediction"]["predictions"][0]["index"])
        return str(result["image_id"])


def _outside_the_worker(process: psutil.Process) -> float:
    """A child that has not yet started its program has its parent's command line, and shares its memory."""
    words, parent = process.cmdline(), process.parent()
    parents = parent.cmdline() if parent else []
    if words == parents or "torchcrate.builder.worker" in (*words, *parents):
        return 0
    return float(process.memory_info().rss)
