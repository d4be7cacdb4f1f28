"""Whether time and memory grow faster than the work, at ten times the model's size and the clients."""

import json
import time
from argparse import Namespace
from pathlib import Path

from torchcrate.builder.measure.timing import in_turn
from torchcrate.serving.folder import ModelFolder

from . import workloads
from .contestants import OURS, Setup
from .processes import TORCHCRATE, PeakMemory, Program, scratch
from .results import Ratio, Results, note_list, ratio_table
from .server import started

_LAYERS = {"100 MB": 6, "1 GB": 60}
_CLIENTS = {"8 clients": 8, "80 clients": 80}
EXPORT, EXPORT_MEMORY = "Export, s", "Export's peak memory, MB"
START, LATENCY = "Start to first right answer, s", "Median latency, 1 client, ms"
MEMORY = "Server's peak memory, MB"
BURST, BURST_MEMORY = "Answering one request from each client, s", "Server's peak memory meanwhile, MB"


def run(options: Namespace, results: Results) -> None:
    results.notes["Models"] = (
        f"a stack of 6 or 60 linear layers, exported once; {options.model} for the clients"
    )
    with scratch() as folder:
        _model_size(options, results, folder)
        _client_count(options, results, folder)


def _model_size(options: Namespace, results: Results, folder: Path) -> None:
    models = {name: _export(name, layers, results, folder) for name, layers in _LAYERS.items()}
    asked = {name: workloads.questions(model, folder, workloads.SMALL)[0] for name, model in models.items()}
    for repeat in range(options.repeats):
        for name in in_turn(list(models), repeat):
            with started(OURS, Setup(), models[name]) as server:
                with PeakMemory(server.program) as peak:
                    results.add(START, name, server.first_answer(asked[name]))
                results.add(LATENCY, name, server.load(asked[name], 1, options.seconds / 4).latency_ms["p50"])
                results.add(MEMORY, name, peak.megabytes)


def _export(name: str, layers: int, results: Results, folder: Path) -> ModelFolder:
    model = [f"--model={workloads.MODELS}:stack", f"--model-args={json.dumps({'layers': layers})}"]
    command = [*TORCHCRATE, "export", *model, f"--name=stack{layers}"]
    env = {"TORCHCRATE_CACHE": str(folder / "cache")}
    with Program(command, folder, env) as program, PeakMemory(program) as peak:
        path = program.output().strip()
        results.add(EXPORT, name, time.perf_counter() - program.started)
    results.add(EXPORT_MEMORY, name, peak.megabytes)
    return ModelFolder.open(folder / path)


def _client_count(options: Namespace, results: Results, folder: Path) -> None:
    model = workloads.exporter(options.model)("torchscript", 8)
    (question,) = workloads.questions(model, folder, workloads.SMALL)
    with started(OURS, Setup(batch=8), model) as server:
        server.first_answer(question)
        for _ in range(options.repeats):
            for name, clients in _CLIENTS.items():
                with PeakMemory(server.program, lambda process: process.memory_info().rss) as peak:
                    results.add(BURST, name, server.load(question, clients, 0).seconds)
                results.add(BURST_MEMORY, name, peak.megabytes)


def markdown(results: Results) -> list[str]:
    pairs = {
        **dict.fromkeys((EXPORT, EXPORT_MEMORY, START, LATENCY, MEMORY), tuple(_LAYERS)),
        **dict.fromkeys((BURST, BURST_MEMORY), tuple(_CLIENTS)),
    }
    ratios = [Ratio(m, (m, tenfold), (m, usual)) for m, (usual, tenfold) in pairs.items()]
    return [note_list(results), ratio_table(ratio.row(results) for ratio in ratios)]
