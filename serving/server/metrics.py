"""The Prometheus metrics."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, Metric, ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from torchcrate.serving.server.memory_budget import Budget

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SIZES = [2**power for power in range(9)]
_OVER_PROCESSES: dict[str, Callable[[list[float]], float]] = {
    "process_cpu_seconds": sum,
    "process_resident_memory_bytes": sum,
    "process_virtual_memory_bytes": sum,
    "process_open_fds": max,  # their limit is for each process
}


class Metrics:
    def __init__(self, budget: Budget) -> None:
        self.registry = CollectorRegistry()
        self.worker_pids: set[int] = set()
        self.registry.register(_Processes(self.worker_pids))
        common: dict[str, Any] = {"namespace": "torchcrate", "registry": self.registry}
        timed = {**common, "buckets": _SECONDS}
        self.requests = Counter(
            "requests", "Requests; status 499 means that the client left.", ["route", "status"], **common
        )
        self.latency = Histogram(
            "request_duration_seconds", "From a request's headers to its answer's end.", ["route"], **timed
        )
        self.batch_size = Histogram("batch_size", "Pictures in each model run.", buckets=_SIZES, **common)
        self.batch_seconds = Histogram("batch_duration_seconds", "Each run of the model.", **timed)
        self.queue_depth = Gauge("queue_depth", "Pictures and tensor requests not yet answered.", **common)
        self.ready = Gauge("ready", "1 while the server takes requests.", **common)
        self.worker_restarts = Counter("worker_restarts", "Workers that ended and were replaced.", **common)
        self.model = Info("model", "Which weights answer, and on which device.", **common)
        used = Gauge("memory_used_bytes", "Memory that requests hold.", ["share"], **common)
        size = Gauge("memory_budget_bytes", "The most they may hold.", ["share"], **common)
        for name, share in vars(budget).items():
            used.labels(name).set_function(partial(getattr, share, "used"))
            size.labels(name).set(share.size)

    def observe_batch(self, size: int, seconds: float) -> None:
        self.batch_size.observe(size)
        self.batch_seconds.observe(seconds)

    def encoded(self, accept: str) -> tuple[bytes, str]:
        """The text and its content type, for an Accept header."""
        encode, content_type = choose_encoder(accept)
        return encode(self.registry), content_type


class _Processes(Collector):
    """The usual `process_*` metrics, over this process and its workers."""

    def __init__(self, workers: set[int]) -> None:
        self._workers = workers
        self._cpu_seconds = 0.0

    def collect(self) -> Iterable[Metric]:
        families = {family.name: family for family in ProcessCollector(registry=None).collect()}

        def include(name: str, value: float) -> None:
            if name in families and name in _OVER_PROCESSES:
                (sample,) = families[name].samples
                families[name].samples = [sample._replace(value=_OVER_PROCESSES[name]([sample.value, value]))]

        ended = os.times()  # so that the counter does not fall when a worker is replaced
        include("process_cpu_seconds", ended.children_user + ended.children_system)
        for pid in list(self._workers):
            for family in ProcessCollector(pid=partial(int, pid), registry=None).collect():
                include(family.name, family.samples[0].value)
        if cpu := families.get("process_cpu_seconds"):
            # A worker that ended just now was counted nowhere, and Prometheus takes a fall for a restart.
            self._cpu_seconds = max(self._cpu_seconds, cpu.samples[0].value)
            cpu.samples = [cpu.samples[0]._replace(value=self._cpu_seconds)]
        return families.values()
