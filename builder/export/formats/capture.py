"""torch.export, which both the .pt2 and the ONNX format start from."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import torch

from torchcrate.builder.export.job import Adapter, Job
from torchcrate.builder.source_lines import explain


def capture(job: Job, *, flat: bool = False) -> torch.export.ExportedProgram:
    """The model as a graph for any batch size."""
    if job.is_torchscript:
        raise job.inexpressible("it is TorchScript already, and torch.export needs a model's Python code.")
    if job.loaded.takes_list:
        raise job.inexpressible("the number of a detector's boxes depends on the picture.")
    batch = ({0: torch.export.Dim.DYNAMIC},)
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # on failure torch prints the whole graph so far
            return torch.export.export(Adapter(job, flat=flat), (job.example,), dynamic_shapes=batch)
    except Exception as error:
        raise job.inexpressible(explain(error)) from error


def nodes_of(program: torch.export.ExportedProgram) -> Iterator[Any]:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes
