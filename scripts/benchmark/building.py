"""torchcrate's builder beside a hand-written Dockerfile, each from an empty engine and registry."""

import compileall
import os
import shutil
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import pip

from torchcrate.builder import cache, progress
from torchcrate.builder.export.cached import export_model
from torchcrate.builder.image import build, layer_contents
from torchcrate.builder.image.base import selection
from torchcrate.builder.image.engine.docker_api import connect
from torchcrate.builder.image.wheels import resolution
from torchcrate.builder.image.wheels.indexes import Indexes, Interpreter, offers
from torchcrate.builder.measure.timing import in_turn
from torchcrate.builder.settings.image import ImageSettings
from torchcrate.builder.settings.resolve import from_keywords
from torchcrate.builder.sources import hub
from torchcrate.serving import runtimes
from torchcrate.serving.folder import Target

from .pipelines import BASELINE, Given, HandWritten, Torchcrate
from .processes import scratch
from .results import Ratio, Results, note_list, ratio_table, sample_table
from .sandbox import Sandbox, require_tools, sandbox

FIRST, SECOND = "resnet50", "resnet18"
IMAGE, PUSH = "First verified image, empty engine, s", "First push, s"
BOTH = "From nothing to a pushed image, s"
ANOTHER, UNCHANGED = "Another model, verified and pushed, s", "Unchanged rerun, s"
SIZE, MEMORY = "Image size, MB", "Builder's peak memory outside the model worker, MB"
ONNX_GPU, ONNX_CPU = "torchcrate ONNX GPU", "torchcrate ONNX CPU"
_IMAGES: list[tuple[str, Target]] = [("torchscript", "gpu"), ("onnx", "gpu"), ("onnx", "cpu")]


def run(options: Namespace, results: Results) -> None:
    require_tools()
    results.notes["Repeats"] = f"{options.repeats}; of the hand-written pipeline, {options.baseline_repeats}"
    results.notes["Models"] = f"{FIRST}, then {SECOND}"
    trials = {
        _onnx: options.repeats,
        _in_one_command: options.repeats,
        _in_two_commands: options.repeats,
        _hand_written: options.baseline_repeats,
    }
    with scratch() as folder:
        with progress.step("Gathering the base, the wheels and the weights"):
            given = _gather(folder)
        for repeat in range(max(trials.values())):
            for trial in in_turn([trial for trial, repeats in trials.items() if repeat < repeats], repeat):
                title = f"Building: {trial.__name__.replace('_', ' ').strip()}, repeat {repeat + 1}"
                with progress.step(title), sandbox(given.base_archive) as empty:
                    engine = empty.docker("info", "--format=Docker {{.ServerVersion}}, {{.Driver}}")
                    results.notes["Engine"] = engine
                    trial(given, empty, results)


def _timed(results: Results, measure: str, who: str, step: Callable[[str], str], model: str = FIRST) -> str:
    os.sync()  # no step pays for the writes of the one before
    started = time.perf_counter()
    image = step(model)
    results.add(measure, who, time.perf_counter() - started)
    return image


def _step_by_step(pipeline: Torchcrate | HandWritten, empty: Sandbox, results: Results) -> None:
    who = pipeline.name
    results.add(SIZE, who, empty.megabytes(_timed(results, IMAGE, who, pipeline.image)))
    _timed(results, PUSH, who, pipeline.push_built)
    _timed(results, ANOTHER, who, pipeline.build_and_push, SECOND)
    _timed(results, UNCHANGED, who, pipeline.build_and_push, SECOND)


def _hand_written(given: Given, empty: Sandbox, results: Results) -> None:
    _step_by_step(HandWritten(given, empty), empty, results)
    who = HandWritten.name
    results.add(BOTH, who, sum(results.values((step, who))[-1] for step in (IMAGE, PUSH)))


def _in_two_commands(given: Given, empty: Sandbox, results: Results) -> None:
    _step_by_step(Torchcrate(given, empty), empty, results)


def _in_one_command(given: Given, empty: Sandbox, results: Results) -> None:
    """`push` uploads while the engine loads, so it takes less than the sum of the two commands."""
    pipeline = Torchcrate(given, empty)
    _timed(results, BOTH, pipeline.name, pipeline.build_and_push)
    results.add(MEMORY, pipeline.name, pipeline.peak_megabytes)


def _onnx(given: Given, empty: Sandbox, results: Results) -> None:
    gpu = Torchcrate(given, empty, "--format=onnx", "--device=gpu")
    results.add(SIZE, ONNX_GPU, empty.megabytes(_timed(results, BOTH, ONNX_GPU, gpu.build_and_push)))
    results.add(MEMORY, ONNX_GPU, gpu.peak_megabytes)
    if not results.values((SIZE, ONNX_CPU)):
        cpu = Torchcrate(given, empty, "--format=onnx", "--device=cpu")
        results.add(SIZE, ONNX_CPU, empty.megabytes(cpu.image(FIRST)))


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
    _download_wheels(settings)
    name = f"{selection.KEPT_REPOSITORY}:{settings.base.python_version}-amd64"
    with archive.open("wb") as file:
        file.writelines(engine.client.api.get_image(name))
    return Given(name, archive, _context(folder / "context", settings), weights, best_class)


def _download_wheels(settings: ImageSettings) -> None:
    """Those of every image that is measured, since the sandbox has no network."""
    for format, device in _IMAGES:
        needs = build.usual_needs(runtimes.for_format(format), device, settings, settings.base.python_version)
        resolution.fetch(resolution.resolve(needs), needs)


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
    if not results.values((BOTH, theirs)):
        return [note_list(results), sample_table(results)]
    ratios = [
        *(Ratio(m, (m, theirs), (m, ours)) for m in (IMAGE, PUSH, BOTH, ANOTHER, UNCHANGED)),
        Ratio(f"{BOTH}, ONNX GPU", (BOTH, theirs), (BOTH, ONNX_GPU)),
        Ratio(f"{SIZE}, CUDA", (SIZE, theirs), (SIZE, ours)),
        Ratio(f"{SIZE}, ONNX GPU", (SIZE, theirs), (SIZE, ONNX_GPU)),
        Ratio(f"{SIZE}, ONNX CPU", (SIZE, theirs), (SIZE, ONNX_CPU)),
    ]
    rows = [ratio.row(results) for ratio in ratios]
    rows += [[MEMORY, f"{who} {results.shown((MEMORY, who))}", "-"] for who in (ours, ONNX_GPU)]
    return [note_list(results), ratio_table(rows)]
