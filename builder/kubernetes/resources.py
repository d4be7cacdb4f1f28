"""The CPU and memory that a pod asks for."""

import math

from torchcrate.builder.image.metadata import ModelFacts
from torchcrate.builder.kubernetes.workload import Object, Workload
from torchcrate.serving import runtimes, tasks
from torchcrate.serving.server.config import Config
from torchcrate.serving.server.memory import WORKER_BYTES, Shares, input_bytes, worker_count

_MIB = 1 << 20
_CUDA_CONTEXT = 1536 * _MIB
# The file as it is read, the loaded weights, and their optimised copy.
_WEIGHT_COPIES = 3
_BYTES_PER_PIXEL = {"cpu": 1024, "gpu": 64}
# The server sizes its thread pools by the limit; without one it would take all of the node's cores.
_CPU_LIMIT = "4"


def resources(workload: Workload) -> Object:
    settings = workload.settings
    memory = _working_memory(workload)
    requests: Object = {
        "cpu": settings.cpu or ("1" if workload.gpus else "500m"),
        "memory": settings.memory or _quantity(memory),
    }
    limits: Object = {
        "cpu": settings.cpu or _CPU_LIMIT,
        "memory": settings.memory or _quantity(2 * memory + _budget(workload.facts, settings.server)),
    }
    if workload.gpus:
        limits[settings.gpu_resource] = workload.gpus
    return {"requests": requests, "limits": limits}


def workers(workload: Workload) -> int:
    """As many as the server would start under the pod's CPU limit."""
    config, limit = workload.settings.server, workload.settings.cpu or _CPU_LIMIT
    cores = int(limit[:-1]) // 1000 if limit.endswith("m") else int(float(limit))
    return worker_count(config, config.threads or cores, bool(workload.gpus))


def _working_memory(workload: Workload) -> int:
    facts = workload.facts
    runtime = runtimes.for_format(facts.format, facts.runtime)
    base = (runtime.build_for("gpu" if workload.gpus else "cpu") or runtime).base_memory
    pixels = max(math.prod(facts.recipe.size), tasks.named(facts.task).min_working_pixels)
    batch = facts.batch_size * pixels * _BYTES_PER_PIXEL["gpu" if workload.gpus else "cpu"]
    # The model makes its outputs even for clients that have left, whom the budget no longer counts.
    batch += facts.batch_size * (facts.output_bytes or 0)
    models = workload.settings.server.instances * (_WEIGHT_COPIES * facts.file_size + batch)
    processes = count * WORKER_BYTES if (count := workers(workload)) > 1 else 0
    return base + (_CUDA_CONTEXT if workload.gpus else 0) + models + processes


def _budget(facts: ModelFacts, config: Config) -> int:
    """The server's own bound on what requests hold."""
    row_bytes = input_bytes(facts.recipe.shape) + _output_bytes(facts)
    return Shares.of(config, facts.batch_size, row_bytes).total


def _output_bytes(facts: ModelFacts) -> int:
    """Where the image's label does not say, allow for a plane of floats for each class or mask."""
    if facts.output_bytes is not None:
        return facts.output_bytes
    return 4 * tasks.named(facts.task).assumed_planes(facts.classes) * math.prod(facts.recipe.size)


def _quantity(size: int) -> str:
    """Rounded up in steps, so that retrained weights do not change the manifests' figures."""
    return f"{math.ceil(size / (128 * _MIB)) * 128}Mi"
