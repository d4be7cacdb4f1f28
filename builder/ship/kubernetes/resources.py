"""The CPU and memory that a pod asks for."""

import math

from torchcrate.builder.ship.kubernetes.workload import Object, Workload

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
# The server's own bounds on them.
_UPLOADS_AND_DECODING = (512 + 1024) * _MIB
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
        "memory": settings.memory or _quantity(2 * memory + _UPLOADS_AND_DECODING),
    }
    if workload.gpus:
        limits[GPU] = workload.gpus
    return {"requests": requests, "limits": limits}


def _working_memory(workload: Workload) -> int:
    facts = workload.facts
    runtime = _ONNX_RUNTIME if facts.format == "onnx" else _TORCH_RUNTIME
    pixels = max(math.prod(facts.recipe.size), _DETECTOR_PIXELS if facts.task == "detection" else 0)
    batch = facts.batch_size * pixels * _BYTES_A_PIXEL["gpu" if workload.gpus else "cpu"]
    return runtime + (_CUDA_CONTEXT if workload.gpus else 0) + _WEIGHT_COPIES * facts.file_size + batch


def _quantity(size: int) -> str:
    """Rounded up in steps, so that retrained weights do not change the manifests' figures."""
    return f"{math.ceil(size / (128 * _MIB)) * 128}Mi"
