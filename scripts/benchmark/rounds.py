"""Measuring servers side by side: a sweep finds each one's best setup, and the winners then take turns."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypeVar

from torchcrate.builder import progress
from torchcrate.builder.measure.timing import in_turn
from torchcrate.serving.folder import ModelFolder

from .contestants import Setup
from .results import Results
from .server import Server, settle, started
from .workloads import Question

T = TypeVar("T")
_SWEEP_RUNS = 3
_SWEEP_SHARE = 0.3  # of a measured run's time


@dataclass(frozen=True)
class Scenario:
    """One client gives a latency, and several a rate."""

    measure: str
    clients: int
    seconds: float

    def best(self, values: Mapping[T, float]) -> T:
        return (min if self.clients == 1 else max)(values, key=values.__getitem__)


@dataclass(frozen=True)
class Contestant:
    """`model` gives the folder for a batch size. `questions` has one for each measure."""

    name: str
    server: str
    setups: Sequence[Setup]
    model: Callable[[int], ModelFolder]
    questions: Mapping[str, Question]

    @property
    def warm_up(self) -> Question:
        return next(iter(self.questions.values()))

    def measured(self, server: Server, scenario: Scenario, share: float = 1.0) -> float:
        with server.awake():
            server.load(self.warm_up, 1, 0)  # timers that ran out in the pause fire now
            found = server.load(self.questions[scenario.measure], scenario.clients, scenario.seconds * share)
        return found.latency_ms["p50"] if scenario.clients == 1 else found.requests_per_second


class Rounds(ExitStack):
    """Holds the servers that won their sweeps, warm and paused, until the `with` block ends."""

    def __init__(self, results: Results, scenarios: Sequence[Scenario]) -> None:
        super().__init__()
        self._results, self._scenarios = results, scenarios
        self._winners: list[tuple[Contestant, dict[str, Server]]] = []

    def sweep(self, who: Contestant) -> float:
        """Returns its best figure in the first scenario."""
        with progress.step(f"Sweeping the settings of {who.name}"):
            servers = {s: self.enter_context(started(who.server, s, who.model(s.batch))) for s in who.setups}
            settle(list(servers.values()), who.warm_up)
            for setup, server in servers.items():
                with server.awake():
                    for _ in range(2):  # TorchScript optimises in its first runs
                        server.load(who.warm_up, min(8, 2 * setup.copies * setup.batch), 0)
            tried = [_tried(who, servers, scenario) for scenario in self._scenarios]
        winners = {}
        for scenario, values in zip(self._scenarios, tried, strict=True):
            self._results.sweeps[f"{who.name}: {scenario.measure}"] = {str(s): v for s, v in values.items()}
            winners[scenario.measure] = scenario.best(values)
        self._results.save()
        for setup in servers.keys() - winners.values():
            servers[setup].program.end()
        self._winners.append((who, {measure: servers[setup] for measure, setup in winners.items()}))
        return tried[0][winners[self._scenarios[0].measure]]

    def repeat(self, repeats: int) -> None:
        """Each repeat goes through them and back, so that a drift in the machine's speed favours none."""
        for repeat in range(repeats):
            order = in_turn(self._winners, repeat)
            for scenario in self._scenarios:
                runs: dict[str, list[float]] = {who.name: [] for who, _ in self._winners}
                for who, servers in [*order, *reversed(order)]:
                    runs[who.name].append(who.measured(servers[scenario.measure], scenario))
                for name, values in runs.items():
                    self._results.add(scenario.measure, name, statistics.mean(values))


def _tried(who: Contestant, servers: Mapping[Setup, Server], scenario: Scenario) -> dict[Setup, float]:
    """Short runs in turn: on shared cores, a single one would often pick the wrong setup."""
    # A batch's wait, a share of the cores and another process on the way can only slow a lone client.
    runs: dict[Setup, list[float]] = {
        s: [] for s in servers if scenario.clients > 1 or s.copies == s.batch == s.workers == 1
    }
    for repeat in range(_SWEEP_RUNS if len(runs) > 1 else 1):
        for setup in in_turn(list(runs), repeat):
            runs[setup].append(who.measured(servers[setup], scenario, _SWEEP_SHARE))
    return {setup: statistics.median(values) for setup, values in runs.items()}
