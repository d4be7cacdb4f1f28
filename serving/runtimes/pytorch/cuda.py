"""The parts of the torch formats that run only on a GPU."""

from collections.abc import Callable
from typing import Any

import torch

_WARM_UP_RUNS = 3  # TorchScript profiles and compiles in its first runs, which a capture must not see


def responds() -> bool:
    try:
        torch.zeros(1, device="cuda").item()
    except RuntimeError as error:
        return isinstance(error, torch.OutOfMemoryError)
    return True


class Graphed:
    """Replays a CUDA graph for each input shape. The next call overwrites the outputs."""

    def __init__(self, module: Callable[[torch.Tensor], Any]) -> None:
        self._module = module
        self._pool = torch.cuda.graph_pool_handle()
        self._captured: dict[object, tuple[torch.cuda.CUDAGraph, torch.Tensor, Any]] = {}

    def __call__(self, images: torch.Tensor) -> Any:
        backends: Any = torch.backends
        key = (images.shape, backends.cudnn.conv.fp32_precision)  # a graph keeps the kernels it captured
        if key not in self._captured:
            self._captured[key] = self._capture(images.clone())
        graph, slot, output = self._captured[key]
        slot.copy_(images)
        graph.replay()
        return output

    def _capture(self, slot: torch.Tensor) -> tuple[torch.cuda.CUDAGraph, torch.Tensor, Any]:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_RUNS):
                self._module(slot)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            output = self._module(slot)
        return graph, slot, output
