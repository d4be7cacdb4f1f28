"""torch.export, which both the .pt2 and the ONNX format start from."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any

import torch

from torchcrate.builder.export.job import Adapter, BatchSizeError, Job
from torchcrate.builder.source_lines import explain


def capture(job: Job, *, flat: bool = False) -> torch.export.ExportedProgram:
    """The model as a graph for any batch size, unless the job fixes it."""
    if job.is_torchscript:
        raise job.inexpressible("it is TorchScript already, and torch.export needs a model's Python code.")
    if job.loaded.takes_list:
        raise job.inexpressible("the number of a detector's boxes depends on the picture.")
    batch = None if job.fixed_batch else ({0: torch.export.Dim.DYNAMIC},)
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # on failure torch prints the whole graph so far
            return torch.export.export(Adapter(job, flat=flat), (job.example,), dynamic_shapes=batch)
    except Exception as error:
        if batch and re.search("specialized|static shape", str(error)):
            raise BatchSizeError("torch.export finds that the model's code fixes the batch size.") from error
        raise job.inexpressible(explain(error)) from error


def program_nodes(program: torch.export.ExportedProgram) -> Iterator[Any]:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes
