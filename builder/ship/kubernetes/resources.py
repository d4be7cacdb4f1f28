"""The CPU and memory that a pod asks for."""

import math

from torchcrate.builder.image.facts import ModelFacts
from torchcrate.builder.ship.kubernetes.workload import Object, Workload
from torchcrate.serving.config import Config
from torchcrate.serving.memory import VARYING_SIDE, Shares, input_bytes

GPU = "nvidia.com/gpu"

_MIB = 1 << 20
_ONNX_RUNTIME = 192 * _MIB
_TORCH_RUNTIME = 640 * _MIB
_CUDA_CONTEXT = 1536 * _MIB
# The file as it is read, the loaded weights, and their optimised copy.
_WEIGHT_COPIES = 3
_BYTES_A_PIXEL = {"cpu": 1024, "gpu": 64}
# Detectors enlarge their input to about this size themselves.
_DETECTOR_PIXELS = 800 * 1333
# ADE20K's, the most among the usual segmenters.
_UNKNOWN_CLASSES = 150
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
        "memory": settings.memory or _quantity(2 * memory + _budget(workload.facts)),
    }
    if workload.gpus:
        limits[GPU] = workload.gpus
    return {"requests": requests, "limits": limits}


def _working_memory(workload: Workload) -> int:
    facts = workload.facts
    runtime = _ONNX_RUNTIME if facts.format == "onnx" else _TORCH_RUNTIME
    pixels = max(math.prod(facts.recipe.size), _DETECTOR_PIXELS if facts.task == "detection" else 0)
    batch = facts.batch_size * pixels * _BYTES_A_PIXEL["gpu" if workload.gpus else "cpu"]
    # The model makes its outputs even for clients that have left, whom the budget no longer counts.
    batch += facts.batch_size * (facts.output_bytes or 0)
    return runtime + (_CUDA_CONTEXT if workload.gpus else 0) + _WEIGHT_COPIES * facts.file_size + batch


def _budget(facts: ModelFacts) -> int:
    """The server's own bound on what requests hold."""
    row_bytes = input_bytes(facts.recipe.size) + _output_bytes(facts)
    return Shares.of(Config(), facts.batch_size, row_bytes).total


def _output_bytes(facts: ModelFacts) -> int:
    """Where the image's label does not say, allow for a plane of floats for each class or mask."""
    if facts.output_bytes is not None:
        return facts.output_bytes
    planes = {"segmentation": facts.classes or _UNKNOWN_CLASSES, "detection": VARYING_SIDE}
    return 4 * planes.get(facts.task, 0) * math.prod(facts.recipe.size)


def _quantity(size: int) -> str:
    """Rounded up in steps, so that retrained weights do not change the manifests' figures."""
    return f"{math.ceil(size / (128 * _MIB)) * 128}Mi"
