"""torchcrate's server beside FastAPI, LitServe, BentoML and TorchServe."""

import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

from torchcrate.builder import progress
from torchcrate.builder.measure.bench import time_in_worker
from torchcrate.builder.measure.running import Subject
from torchcrate.builder.measure.timing import Effort, in_turn
from torchcrate.serving import cpus
from torchcrate.serving.folder import ModelFolder

from . import venvs, workloads
from .contestants import FORMATS, OURS, PEERS, Setup
from .processes import PeakMemory, scratch
from .results import Ratio, Results, note_list, number, ratio_table, sample_table, table
from .server import Server, settle, started
from .workloads import Question

T = TypeVar("T")
Export = Callable[[str, int], ModelFolder]

RATE = "Requests/s, 8 clients"
LATENCY = "Median latency, 1 client, ms"
BARE = "Bare model, images/s"
SMALL_RATE = "Near-free model, 500×375, requests/s"
LARGE_RATE = "Near-free model, 12 MP, requests/s"
START = "Start to first right answer, s"
MEMORY = "Peak memory, 16 clients, 12 MP, MB"
OPTIMISED = "best peer, optimised"
_CLIENTS = 8
_BATCHES = (1, 8)
_SWEEP_RUNS = 3


@dataclass(frozen=True)
class Scenario:
    measure: str
    question: Question
    clients: int
    seconds: float

    def of(self, server: Server, share: float = 1.0) -> float:
        found = server.load(self.question, self.clients, self.seconds * share)
        return found.latency_ms["p50"] if self.measure == LATENCY else found.requests_per_second

    def best(self, values: Mapping[T, float]) -> T:
        return (min if self.measure == LATENCY else max)(values, key=values.__getitem__)


def run(options: Namespace, results: Results) -> None:
    peers = _installed(options.peers, results)
    results.notes["Model"] = options.model
    real, free = cache(workloads.exporter(options.model)), cache(workloads.exporter(workloads.NEAR_FREE))
    wanted = [(real, format) for format in FORMATS.values()] + [(free, "torchscript")]
    progress.in_parallel([partial(f, format, batch) for f, format in wanted for batch in _BATCHES], 2)
    with scratch() as folder:
        sizes = (workloads.SMALL, workloads.LARGE)
        small, large = workloads.questions(real("torchscript", 1), folder, *sizes)
        free_small, free_large = workloads.questions(free("torchscript", 1), folder, *sizes)
    results.notes["Pictures"] = " and ".join(progress.human_size(len(q.picture)) for q in (small, large))
    seconds, rounds = options.seconds, _Rounds(results, options.repeats)
    if "model" in options.only:
        scenarios = [Scenario(RATE, small, _CLIENTS, seconds), Scenario(LATENCY, small, 1, seconds * 0.4)]
        with ExitStack() as rounds.stack:
            rounds.with_the_model(peers, real, scenarios)
    if "overhead" in options.only:
        scenarios = [
            Scenario(SMALL_RATE, free_small, _CLIENTS, seconds * 0.5),
            Scenario(LARGE_RATE, free_large, _CLIENTS, seconds * 0.5),
        ]
        with ExitStack() as rounds.stack:
            rounds.overhead(peers, free, scenarios)
    if "start" in options.only:
        rounds.from_cold(peers, real, small, large)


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


class _Rounds:
    def __init__(self, results: Results, repeats: int) -> None:
        self.results, self.repeats = results, repeats
        self.stack = ExitStack()  # holds the servers that won their sweep
        self.setups = list(dict.fromkeys([*(Setup(1, batch) for batch in _BATCHES), Setup(cpus.available())]))

    def with_the_model(self, peers: Sequence[str], export: Export, scenarios: Sequence[Scenario]) -> None:
        entries = {who: self._sweep(who, who, self.setups, export, scenarios) for who in [*FORMATS, *peers]}
        if peers:
            best = max(peers, key=lambda who: max(self.results.sweeps[f"{who}: {RATE}"].values()))
            self.results.notes[OPTIMISED.capitalize()] = f"{best}, with the model channels-last and frozen"
            setups = [replace(setup, optimised=True) for setup in self.setups]
            entries[OPTIMISED] = self._sweep(OPTIMISED, best, setups, export, scenarios)
        for _ in self._repeated(entries, scenarios):
            self._bare(export)

    def overhead(self, peers: Sequence[str], export: Export, scenarios: Sequence[Scenario]) -> None:
        setups = [setup for setup in self.setups if setup.batch == 1]  # a free model gains nothing
        entries = {OURS: self._sweep(OURS, OURS, self.setups, export, scenarios)}
        entries |= {who: self._sweep(who, who, setups, export, scenarios) for who in peers}
        list(self._repeated(entries, scenarios))

    def from_cold(self, peers: Sequence[str], export: Export, small: Question, large: Question) -> None:
        """One worker at batch 1, with which each starts soonest and holds least. Nothing else is running."""
        for repeat in range(self.repeats):
            for who in in_turn([*FORMATS, *peers], repeat):
                with started(who, Setup(), _folder(who, Setup(), export)) as server:
                    self.results.add(START, who, server.first_answer(small))
                    with PeakMemory(server.program) as peak:
                        server.load(large, 16, 0)
                    self.results.add(MEMORY, who, peak.megabytes)

    def _sweep(
        self, name: str, who: str, setups: Sequence[Setup], export: Export, scenarios: Sequence[Scenario]
    ) -> dict[str, Server]:
        """The best server for each measure, warm and paused. The others are ended."""
        with progress.step(f"Sweeping the settings of {name}"):
            servers = {s: self.stack.enter_context(started(who, s, _folder(who, s, export))) for s in setups}
            settle(list(servers.values()), scenarios[0].question)
            for setup, server in servers.items():
                with server.awake():
                    for _ in range(2):  # TorchScript optimises in its first runs
                        server.load(scenarios[0].question, min(_CLIENTS, 2 * setup.workers * setup.batch), 0)
            values = {scenario.measure: _tried(servers, scenario) for scenario in scenarios}
        for measure, found in values.items():
            self.results.sweeps[f"{name}: {measure}"] = {str(setup): value for setup, value in found.items()}
        self.results.save()
        winners = {s.measure: s.best(values[s.measure]) for s in scenarios}
        for setup in servers.keys() - winners.values():
            servers[setup].program.end()
        return {measure: servers[setup] for measure, setup in winners.items()}

    def _repeated(
        self, entries: dict[str, dict[str, Server]], scenarios: Sequence[Scenario]
    ) -> Iterator[int]:
        for repeat in range(self.repeats):
            for scenario in scenarios:
                for name in in_turn(list(entries), repeat):
                    server = entries[name][scenario.measure]
                    with server.awake():
                        server.load(scenarios[0].question, 1, 0)  # timers that ran out in the pause fire now
                        self.results.add(scenario.measure, name, scenario.of(server))
            yield repeat

    def _bare(self, export: Export) -> None:
        """The model as the server runs it, with no HTTP or picture, at the better batch size."""
        subjects = {
            f"{who}: {batch}": Subject(export(format, batch), ("default",))
            for who, format in FORMATS.items()
            for batch in _BATCHES
        }
        laps = time_in_worker(subjects, Effort(3))
        for who in FORMATS:
            self.results.add(BARE, who, max(laps[f"{who}: {n}"].timing.images_per_second for n in _BATCHES))


def _tried(servers: Mapping[Setup, Server], scenario: Scenario) -> dict[Setup, float]:
    """Short runs in turn: on shared cores, a single one would often pick the wrong setting."""
    # A batch's wait and a share of the cores can only slow a lone client.
    runs: dict[Setup, list[float]] = {
        s: [] for s in servers if scenario.clients > 1 or s.workers == s.batch == 1
    }
    for repeat in range(_SWEEP_RUNS if len(runs) > 1 else 1):
        for setup in in_turn(list(runs), repeat):
            with servers[setup].awake():
                runs[setup].append(scenario.of(servers[setup], share=0.2))
    return {setup: statistics.median(values) for setup, values in runs.items()}


def _folder(who: str, setup: Setup, export: Export) -> ModelFolder:
    return export(FORMATS[who], setup.batch) if who in FORMATS else export("torchscript", 1)


def markdown(results: Results) -> list[str]:
    ratios = [
        Ratio(m, (m, OURS), results.best(m, PEERS, m in (LATENCY, START, MEMORY))) for m in results.samples
    ]
    setups = list(dict.fromkeys(setup for sweep in results.sweeps.values() for setup in sweep))
    sweeps = [
        [name, *(number(sweep[setup]) if setup in sweep else "-" for setup in setups)]
        for name, sweep in results.sweeps.items()
    ]
    return [
        note_list(results),
        ratio_table(ratio.row(results) for ratio in ratios),
        sample_table(results),
        *([table([["Sweep, in short runs", *setups], *sweeps])] if sweeps else []),
    ]
