"""Eager, plain TorchScript, the serving path and the whole server on a GPU. Needs no engine or network."""

import io
import json
import multiprocessing
import re
import urllib.request
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from PIL import Image

from torchcrate.builder import worker
from torchcrate.builder.errors import InputError, StepError, TorchcrateError
from torchcrate.builder.export.cached import CAT, export_model
from torchcrate.builder.measure import load
from torchcrate.builder.measure.bench import time_in_worker
from torchcrate.builder.measure.running import Subject
from torchcrate.builder.measure.timing import Effort
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.settings.resolve import from_keywords
from torchcrate.serving import cpus
from torchcrate.serving.errors import ServingError
from torchcrate.serving.folder import ModelFolder

from .processes import TORCHCRATE, Program, free_port, scratch
from .results import Ratio, Results, note_list, ratio_table, sample_table

PLAIN, OURS, GRAPHED = "TorchScript", "torchcrate", "torchcrate, CUDA graphs"
ALONE = "torchcrate, one process"
_SPEED_UPS = {PLAIN: (), OURS: ("default",), GRAPHED: ("default", "cuda-graphs")}
_SERVERS = {
    OURS: {},
    GRAPHED: {"TORCHCRATE_SPEED_UPS": "default,cuda-graphs"},
    ALONE: {"TORCHCRATE_WORKERS": "1"},
}
_TF32_TOLERANCE = 1e-2  # all are timed as torch runs by default, with TF32 convolutions


def run(options: Namespace, results: Results) -> None:
    """Goes on past a failure, since a GPU may be had for minutes only."""
    if not options.on_cpu and (
        problem := worker.call("torchcrate.serving.runtimes.pytorch.devices:gpu_problem")
    ):
        raise InputError(f"No GPU can be used: {problem}.", "To try the benchmark's code here, add --on-cpu.")
    results.notes["Model"] = f"{options.model}, seeded random weights"
    if options.on_cpu:
        results.notes["Device"] = "cpu"
    failures = []
    for precision in options.precisions:
        keywords = {"model": options.model, "weights": "none", "precision": precision}
        settings = from_keywords({**keywords, "batch_size": max(options.batch_sizes)}).model
        folder = export_model(settings).folder
        jobs = {f"batch {size}": partial(_time_model, settings, size) for size in options.batch_sizes}
        jobs |= {who: partial(_time_server, who, variables) for who, variables in _SERVERS.items()}
        for name, job in jobs.items():
            try:
                job(folder, options, results)
            except (TorchcrateError, ServingError, RuntimeError) as error:  # the last is a worker's crash
                failures.append(f"{precision}, {name}: {error}")
    if failures:
        raise StepError("\n".join(failures))


def _time_model(
    settings: ModelSettings, size: int, folder: ModelFolder, options: Namespace, results: Results
) -> None:
    folder = replace(folder, info=replace(folder.info, batch_size=size))
    subjects = {"eager": Subject(folder, eager=settings)}
    subjects |= {name: Subject(folder, wanted) for name, wanted in _SPEED_UPS.items()}
    tolerance = max(_TF32_TOLERANCE, *folder.info.tolerances.values())
    case = f"{settings.precision}, batch {size}"
    for _ in range(options.repeats):
        for name, lap in time_in_worker(subjects, Effort(3, options.seconds / 4)).items():
            if not lap.error <= tolerance:
                raise StepError(f"{name} differs from eager by {lap.error:.1e}.")
            results.notes["Device"] = lap.device
            if name == GRAPHED:
                results.notes[f"Speed-ups kept, {case}"] = ", ".join(lap.speed_ups)
            _require_graphs(name, lap.speed_ups, options)
            results.add(f"{case}, images/s", name, lap.timing.images_per_second)


def _time_server(
    who: str, variables: Mapping[str, str], folder: ModelFolder, options: Namespace, results: Results
) -> None:
    """Twice a batch of clients, so that the next batch fills while one runs."""
    port, clients, case = str(free_port()), 2 * folder.info.batch_size, f"{folder.info.precision}, server"
    endpoint, picture = load.Endpoint.parse(f"127.0.0.1:{port}"), _jpeg()
    command = [*TORCHCRATE, "serve", str(folder.path), "--host", "127.0.0.1", "--port", port]
    env = {"TORCHCRATE_DEVICE": "cpu" if options.on_cpu else "gpu", "TORCHCRATE_MAX_QUEUE": str(2 * clients)}
    if options.on_cpu:  # a GPU has several by default
        env["TORCHCRATE_WORKERS"] = "2"
    with scratch(None) as work, Program(command, work, {**env, **variables}) as server:
        server.wait_until(lambda: bool(_classes_given(endpoint, picture)))
        results.notes[f"Speed-ups kept, {case}, {who}"] = ", ".join(kept := _speed_ups_of(port))
        _require_graphs(who, kept, options)
        is_right = partial(_is_among, _classes_given(endpoint, picture))
        # One process of clients would reach its own limit before a GPU does.
        processes = min(clients, max(1, cpus.available() // 4))
        shares = [len(range(first, clients, processes)) for first in range(processes)]
        with multiprocessing.get_context("fork").Pool(processes) as pool:

            def loaded(shares: list[int], seconds: float) -> list[load.Load]:
                found = pool.starmap(load.run, [(endpoint, picture, n, seconds, is_right) for n in shares])
                if failures := [one.failures for one in found if one.failures]:
                    raise server.failure(f"failed requests, {failures}")
                return found

            loaded(shares, options.seconds / 6)
            for _ in range(options.repeats):
                rate = sum(one.requests_per_second for one in loaded(shares, options.seconds))
                results.add(f"{case}, {clients} clients, requests/s", who, rate)
                (alone,) = loaded([1], options.seconds / 3)
                results.add(f"{case}, 1 client, median ms", who, alone.latency_ms["p50"])


def _require_graphs(who: str, kept: Sequence[str], options: Namespace) -> None:
    """A speed-up that fails the self-check is dropped, and the figure would then be misnamed."""
    if who == GRAPHED and not options.on_cpu and "cuda-graphs" not in kept:
        raise StepError("The start-up check dropped cuda-graphs, so there is no figure for them.")


def _jpeg() -> bytes:
    with Image.open(CAT) as cat:
        cat.convert("RGB").resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _classes(answer: bytes) -> list[int]:
    return [item["index"] for item in json.loads(answer)["predictions"]]


def _classes_given(endpoint: load.Endpoint, picture: bytes) -> list[int]:
    try:
        return _classes(load.require_answer(endpoint, picture))
    except StepError:
        return []


def _is_among(alone: list[int], answer: bytes) -> bool:
    """Random weights give near ties, so the best class need only be among those for the picture alone."""
    return _classes(answer)[0] in alone


def _speed_ups_of(port: str) -> list[str]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
        names: str = re.findall('speed_ups="(.*?)"', response.read().decode())[0]
    return names.split(",")


def markdown(results: Results) -> list[str]:
    on_cpu = results.notes.get("Device") == "cpu"
    ratios = [
        Ratio(m, (m, GRAPHED), (m, PLAIN)) if m.endswith("images/s") else Ratio(m, (m, OURS), (m, ALONE))
        for m in results.samples
    ]
    warning = ["**Run on the CPU, with no CUDA graph: these say nothing about a GPU.**"] * on_cpu
    return [*warning, note_list(results), ratio_table(r.row(results) for r in ratios), sample_table(results)]
