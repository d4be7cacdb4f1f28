"""torchcrate's builder beside a hand-written Dockerfile, each from an empty engine and registry."""

import compileall
import os
import shutil
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import pip

from torchcrate.builder import cache, progress
from torchcrate.builder.export.cached import export_model
from torchcrate.builder.image import layer_contents
from torchcrate.builder.image.base import selection
from torchcrate.builder.image.engine.docker_api import connect
from torchcrate.builder.image.wheels import resolution
from torchcrate.builder.image.wheels.indexes import Indexes, Interpreter, offers
from torchcrate.builder.measure.timing import in_turn
from torchcrate.builder.settings.image import ImageSettings
from torchcrate.builder.settings.resolve import from_keywords
from torchcrate.builder.sources import hub

from .pipelines import BASELINE, Given, HandWritten, Torchcrate
from .processes import scratch
from .results import Ratio, Results, note_list, ratio_table
from .sandbox import require_tools, sandbox

T = TypeVar("T")

FIRST, SECOND = "resnet50", "resnet18"
IMAGE, PUSH = "First verified image, empty engine, s", "First push, s"
BOTH = "From nothing to a pushed image, s"
ANOTHER, UNCHANGED = "Another model, verified and pushed, s", "Unchanged rerun, s"
SIZE, MEMORY = "Image size, MB", "Builder's peak memory outside the model worker, MB"
ONNX = "torchcrate ONNX"
_PIPELINES: list[type[Torchcrate | HandWritten]] = [Torchcrate, HandWritten]


def run(options: Namespace, results: Results) -> None:
    require_tools()
    results.notes["Models"] = f"{FIRST}, then {SECOND}"
    with scratch() as folder:
        with progress.step("Gathering the base, the wheels and the weights"):
            given = _gather(folder)
        for repeat in range(options.repeats):
            for kind in in_turn(_PIPELINES, repeat):
                with progress.step(f"Building: {kind.name}, repeat {repeat + 1}"):
                    _measure(kind, given, results)


def _measure(kind: type[Torchcrate | HandWritten], given: Given, results: Results) -> None:
    def timed(measure: str, step: Callable[[str], T], model: str) -> T:
        os.sync()  # no step pays for the writes of the one before
        started = time.perf_counter()
        made = step(model)
        results.add(measure, kind.name, time.perf_counter() - started)
        return made

    with sandbox(given.base_archive) as empty:
        results.notes["Engine"] = empty.docker("info", "--format=Docker {{.ServerVersion}}, {{.Driver}}")
        pipeline = kind(given, empty)
        image = timed(IMAGE, pipeline.image, FIRST)
        results.add(SIZE, kind.name, empty.megabytes(image))
        timed(PUSH, pipeline.push_built, FIRST)
        results.add(BOTH, kind.name, sum(results.values((step, kind.name))[-1] for step in (IMAGE, PUSH)))
        timed(ANOTHER, pipeline.build_and_push, SECOND)
        timed(UNCHANGED, pipeline.build_and_push, SECOND)
        if isinstance(pipeline, Torchcrate):
            results.add(MEMORY, kind.name, pipeline.peak_megabytes)
            if not results.values((SIZE, ONNX)):
                pipeline.peak_megabytes = 0
                results.add(
                    SIZE, ONNX, empty.megabytes(pipeline.image(FIRST, "--format=onnx", "--device=cpu"))
                )
                results.add(MEMORY, ONNX, pipeline.peak_megabytes)


def _gather(folder: Path) -> Given:
    """All that needs the network or this machine's own engine."""
    weights, best_class = {}, {}
    for model in (FIRST, SECOND):
        exported = export_model(from_keywords({"model": model}).model)
        repository, _, commit = exported.folder.info.weights.source.removeprefix("hf:").partition("@")
        weights[model] = hub.fetch(repository, commit).weights
        best_class[model] = exported.report["prediction"]["predictions"][0]["index"]
    engine, settings, archive = connect(), from_keywords({}).image, folder / "base.tar"
    selection.choose(engine, settings.base)
    name = f"{selection.KEPT_REPOSITORY}:{settings.base.python_version}-amd64"
    with archive.open("wb") as file:
        file.writelines(engine.client.api.get_image(name))
    return Given(name, archive, _context(folder / "context", settings), weights, best_class)


def requirements() -> list[str]:
    """What torchcrate's image asks for too. The baseline is spared torchvision."""
    server = layer_contents.server_packages("linux/amd64")
    return [f"torch=={resolution.installed_version('torch')}", *server]


def _context(folder: Path, settings: ImageSettings) -> Path:
    """Only the wheels that pip will install. Copying them also puts them in the page cache for both."""
    (folder / "wheels").mkdir(parents=True)
    target = Interpreter(settings.platform, settings.base.python_version)
    local = Indexes(only_folders=(cache.folder("wheels"),))
    for offer in offers(requirements(), target, local):
        shutil.copyfile(resolution.path_of(offer), folder / "wheels" / offer.file)
    (folder / "requirements.txt").write_text("\n".join(requirements()))
    for name in ("Dockerfile", "check.py"):
        shutil.copyfile(BASELINE / name, folder / name)
    compileall.compile_dir(shutil.copytree(Path(pip.__file__).parent, folder / "pip" / "pip"), quiet=2)
    return folder


def markdown(results: Results) -> list[str]:
    theirs, ours = HandWritten.name, Torchcrate.name
    ratios = [
        *(Ratio(m, (m, theirs), (m, ours)) for m in (IMAGE, PUSH, BOTH, ANOTHER, UNCHANGED)),
        Ratio(f"{SIZE}, CUDA", (SIZE, theirs), (SIZE, ours)),
        Ratio(f"{SIZE}, ONNX", (SIZE, theirs), (SIZE, ONNX)),
    ]
    rows = [ratio.row(results) for ratio in ratios]
    rows += [[MEMORY, f"{who} {results.shown((MEMORY, who))}", "-"] for who in (ours, ONNX)]
    return [note_list(results), ratio_table(rows)]
