"""The Prometheus metrics."""

from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from torchcrate.serving.server.memory_budget import Budget

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SIZES = [2**power for power in range(9)]


class Metrics:
    def __init__(self, budget: Budget) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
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
        self.model = Info("model", "Which weights answer, and on which device.", **common)
        used = Gauge("memory_used_bytes", "Memory that requests hold.", ["share"], **common)
        size = Gauge("memory_budget_bytes", "The most they may hold.", ["share"], **common)
        for name, share in vars(budget).items():
            used.labels(name).set_function(partial(getattr, share, "used"))
            size.labels(name).set(share.size)

    def observe_batch(self, size: int, seconds: float) -> None:
        self.batch_size.observe(size)
        self.batch_seconds.observe(seconds)
