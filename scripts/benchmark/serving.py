"""torchcrate's server beside FastAPI, LitServe, BentoML and TorchServe."""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from torchcrate.builder import parallel, progress
from torchcrate.builder.measure.timing import in_turn
from torchcrate.serving import cpus
from torchcrate.serving.folder import ModelFolder

from . import model_process, photos, quantised, venvs, workloads
from .contestants import OURS, PEERS, Setup
from .processes import PeakMemory, scratch
from .results import Ratio, Results, note_list, number, ratio_table, sample_table, table
from .rounds import Contestant, Rounds, Scenario
from .server import started
from .workloads import LARGE, SMALL, Question

RATE = "Requests/s, 8 clients"
LATENCY = "Median latency, 1 client, ms"
SMALL_RATE = "Near-free model, 500×375, requests/s"
LARGE_RATE = "Near-free model, 12 MP, requests/s"
START = "Start to first right answer, s"
MEMORY = "Peak memory, 16 clients, 12 MP, MB"
ONNX_RUNTIME, OPENVINO, SIMD = (f"{OURS} {name}" for name in ("ONNX Runtime", "OpenVINO", "SIMD"))
PEER_ON_OPENVINO = "best peer on OpenVINO"
_ONNX = {"format": "onnx", "device": "cpu"}
_EXPORTS = {OURS: {"format": "torchscript"}, ONNX_RUNTIME: _ONNX, OPENVINO: {**_ONNX, "runtime": "openvino"}}
_CLIENTS = 8

Models = Mapping[str, Callable[[int], ModelFolder]]  # for each of our contestants, by batch size


def run(options: Namespace, results: Results) -> None:
    peers = _installed(options.peers, results)
    results.notes["Model"] = options.model
    models = {who: _exporter(options.model, settings) for who, settings in _EXPORTS.items()}
    free = _exporter(workloads.NEAR_FREE, _EXPORTS[OURS])
    glance = _exporter(workloads.GLANCE, _ONNX)
    # All are exported first, so that nothing disturbs a measurement.
    needs = {
        "model": [(model, size) for model in models.values() for size in {1, options.batch}],
        "overhead": [(free, size) for size in (1, _CLIENTS)],
        "process": [(glance, model_process.BATCH)],
        "start": [(model, 1) for model in models.values()],
    }
    wanted = dict.fromkeys(need for group in options.only for need in needs[group])
    parallel.in_parallel([partial(model, size) for model, size in wanted], 2)
    if "model" in options.only:
        _with_the_model(options, results, peers, models)
    if "overhead" in options.only:
        _overhead(options, results, peers, free)
    if "process" in options.only:
        model = glance(model_process.BATCH)
        model_process.measure(model, _questions(model, SMALL)[0], options.repeats, options.seconds, results)
    if "start" in options.only:
        _from_cold(options, results, peers, models)


def _exporter(model: str, settings: Mapping[str, str]) -> Callable[[int], ModelFolder]:
    return cache(lambda batch_size: workloads.exported(model, batch_size=batch_size, **settings))


def _installed(names: Sequence[str], results: Results) -> list[str]:
    versions = {}
    for name in names:
        peer = PEERS[name]
        if peer.missing:
            results.notes[name] = f"left out, because `{peer.missing}` is not installed"
            progress.warn("%s is %s. It needs Java 17 or newer.", name, results.notes[name])
        else:
            versions[name] = venvs.version(venvs.python_with(peer.packages), peer.packages[0])
    results.notes["Peers"] = ", ".join(f"{name} {version}" for name, version in versions.items())
    return list(versions)


def _questions(model: ModelFolder, *sizes: tuple[int, int]) -> list[Question]:
    with scratch() as folder:
        return workloads.questions(model, folder, *sizes)


def _with_the_model(options: Namespace, results: Results, peers: Sequence[str], models: Models) -> None:
    asked = dict.fromkeys((RATE, LATENCY), *_questions(models[OURS](1), SMALL))
    cores = cpus.available()
    theirs = list(dict.fromkeys([Setup(), Setup(batch=options.batch), Setup(copies=cores)]))
    ours = list(dict.fromkeys([*theirs, Setup(copies=cores, workers=2)]))
    scenarios = [Scenario(RATE, _CLIENTS, options.seconds * 0.7), Scenario(LATENCY, 1, options.seconds / 4)]
    int8 = [_in_int8(options, results, who, models[who](1), ours) for who in (ONNX_RUNTIME, OPENVINO)]
    with Rounds(results, scenarios) as rounds:
        for who, model in models.items():
            rounds.sweep(Contestant(who, OURS, ours, model, asked))
        for contestant in int8:
            rounds.sweep(contestant)
        rates = {
            who: rounds.sweep(Contestant(who, who, theirs, lambda _: models[OURS](1), asked)) for who in peers
        }
        if rates:
            results.notes["Best peer on OpenVINO"] = best = scenarios[0].best(rates)
            rounds.sweep(Contestant(PEER_ON_OPENVINO, best, theirs, lambda _: models[OPENVINO](1), asked))
        rounds.repeat(options.repeats)


def _in_int8(
    options: Namespace, results: Results, who: str, fp32: ModelFolder, setups: Sequence[Setup]
) -> Contestant:
    """Its answers are held to its own file's, which the gate has compared with fp32."""
    name = f"{who} int8"
    folder, gate = quantised.of(options.model, fp32, options.calibrate or photos.folder())
    results.notes[name] = "; ".join(gate)
    asked = dict.fromkeys((RATE, LATENCY), *_questions(folder, SMALL))
    return Contestant(name, OURS, [setup for setup in setups if setup.batch == 1], lambda _: folder, asked)


def _overhead(
    options: Namespace, results: Results, peers: Sequence[str], free: Callable[[int], ModelFolder]
) -> None:
    asked = dict(zip((SMALL_RATE, LARGE_RATE), _questions(free(1), SMALL, LARGE), strict=True))
    results.notes["Pictures"] = " and ".join(progress.human_size(len(q.picture)) for q in asked.values())
    cores = cpus.available()
    ours = [Setup(batch=size, workers=count) for count in (1, max(2, cores)) for size in (1, _CLIENTS)]
    with Rounds(results, [Scenario(measure, _CLIENTS, options.seconds / 3) for measure in asked]) as rounds:
        rounds.sweep(Contestant(OURS, OURS, ours, free, asked))
        rounds.sweep(Contestant(SIMD, OURS, [replace(setup, simd=True) for setup in ours], free, asked))
        for who in peers:
            # A wait for a batch costs far more than this model does.
            batch = 1 if PEERS[who].waits_for_batches else _CLIENTS
            setups = list(dict.fromkeys([Setup(), Setup(cores), Setup(cores, batch)]))
            rounds.sweep(Contestant(who, who, setups, lambda _: free(1), asked))
        rounds.repeat(options.repeats)


def _from_cold(options: Namespace, results: Results, peers: Sequence[str], models: Models) -> None:
    """One copy at batch 1, with which each starts soonest and holds least. Nothing else is running."""
    small, large = _questions(models[OURS](1), SMALL, LARGE)
    for repeat in range(options.repeats):
        for who in in_turn([*models, *peers], repeat):
            with started(who if who in PEERS else OURS, Setup(), models.get(who, models[OURS])(1)) as server:
                results.add(START, who, server.first_answer(small))
                with PeakMemory(server.program) as peak:
                    server.load(large, 16, 0)
                results.add(MEMORY, who, peak.megabytes)


def markdown(results: Results) -> list[str]:
    ratios = [
        Ratio(measure, (measure, who), results.best(measure, PEERS, measure in (LATENCY, START, MEMORY)))
        for measure, measured in results.samples.items()
        for who in measured
        if who.startswith(OURS)
    ]
    shares = [m for m in (RATE, LATENCY) if results.values((m, PEER_ON_OPENVINO))]
    ratios += [Ratio(f"{m}, the server's share", (m, OPENVINO), (m, PEER_ON_OPENVINO)) for m in shares]
    sweeps = [
        [name, "; ".join(f"{number(value)} with {setup}" for setup, value in sweep.items())]
        for name, sweep in results.sweeps.items()
    ]
    groups = [(RATE, LATENCY, START, MEMORY), (SMALL_RATE, LARGE_RATE), model_process.MEASURES]
    return [
        note_list(results),
        *([ratio_table(ratio.row(results) for ratio in ratios)] if ratios else []),
        *(sample_table(results, group) for group in groups if results.samples.keys() & group),
        *([table([["Sweep", "In short runs"], *sweeps])] if sweeps else []),
    ]
