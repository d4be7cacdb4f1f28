"""What `/metrics` shows."""

import functools

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from torchcrate.serving.server.memory_budget import Budget

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, budget: Budget) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "torchcrate_requests",
            "Requests; status 499 means that the client left.",
            ["route", "status"],
            registry=registry,
        )
        self.latency = Histogram(
            "torchcrate_request_duration_seconds",
            "From a request's headers until its answer is sent.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.batch_size = Histogram(
            "torchcrate_batch_size",
            "Pictures in each run of the model.",
            buckets=[2**power for power in range(9)],
            registry=registry,
        )
        self.batch_seconds = Histogram(
            "torchcrate_batch_duration_seconds", "Each run of the model.", buckets=_SECONDS, registry=registry
        )
        self.queue_depth = Gauge(
            "torchcrate_queue_depth",
            "Pictures and tensor requests accepted and not yet answered.",
            registry=registry,
        )
        self.ready = Gauge("torchcrate_ready", "1 while the server takes requests.", registry=registry)
        self.model = Info("torchcrate_model", "Which weights answer, and on which device.", registry=registry)
        used, size = (
            Gauge(f"torchcrate_memory_{name}_bytes", text, ["share"], registry=registry)
            for name, text in [("used", "Memory that requests hold."), ("budget", "The most they may hold.")]
        )
        for name, share in vars(budget).items():
            used.labels(name).set_function(functools.partial(getattr, share, "used"))
            size.labels(name).set(share.size)

    def observe_batch(self, size: int, seconds: float) -> None:
        self.batch_size.observe(size)
        self.batch_seconds.observe(seconds)
