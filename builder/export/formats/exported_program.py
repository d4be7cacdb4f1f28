"""torch.export archives (.pt2)."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchcrate.builder.errors import StepError
from torchcrate.builder.export.formats.base import Format, Written

if TYPE_CHECKING:
    from torchcrate.builder.export.job import Job

_LOADS_WITH = ("sympy", "networkx", "filelock")


class ExportedProgram(Format):
    suffix = ".pt2"
    packages = _LOADS_WITH

    def write(self, job: "Job", method: str, path: Path) -> Written:
        import torch
        from torch.export.passes import move_to_device_pass

        from torchcrate.builder.export.formats.capture import capture, program_nodes
        from torchcrate.builder.private_api import ASSERT_METADATA

        program = capture(job)
        program.example_inputs = None
        for node in list(program_nodes(program)):
            if node.target is ASSERT_METADATA:
                node.graph.erase_node(node)  # it would tie the input to the example's dtype
            for key in ("stack_trace", "from_node"):  # paths, and addresses in this process
                node.meta.pop(key, None)
            _free_of_strides(node)
        saved = io.BytesIO()  # from a path, torch would put the file's name inside it
        torch.export.save(program, saved)
        path.write_bytes(saved.getbuffer())
        operators = {
            node.target.name() for node in program_nodes(program) if hasattr(node.target, "namespace")
        }
        requires = job.packages_for(operators)
        if "torchvision" in requires:
            raise job.inexpressible("it uses torchvision's operators")
        if job.settings.device == "cpu":
            return Written((*requires, *_LOADS_WITH))
        for node in program_nodes(move_to_device_pass(program, "meta")):
            if any(value == torch.device("cpu") for value in (*node.args, *node.kwargs.values())):
                raise StepError(
                    f"The CPU is fixed in the exported program, at {node.target}.",
                    "Take devices from the input (device=x.device), or use DEVICE=cpu.",
                )
        return Written((*requires, *_LOADS_WITH), "every device in the graph moves at load")


def _free_of_strides(node: Any) -> None:
    """torch.export drops a `.contiguous()` that does nothing here, but a GPU's kernels give other strides."""
    import torch

    from torchcrate.builder.private_api import UNSAFE_VIEW

    aten = torch.ops.aten
    if node.target in (aten.view.default, UNSAFE_VIEW):
        node.target = aten.reshape.default
    elif node.target is aten.view_as.default:
        node.target = aten.reshape_as.default
    elif node.target in (aten.as_strided.default, aten.view.dtype, aten.view_as_complex.default):
        source = node.args[0]
        if source.meta["val"].is_contiguous():
            with node.graph.inserting_before(node):
                dense = node.graph.call_function(aten.contiguous.default, (source,))
            dense.meta.update(node.meta, val=source.meta["val"])
            node.update_arg(0, dense)
