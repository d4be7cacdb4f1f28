"""TorchScript (.pt), by scripting or tracing."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchcrate.builder.errors import InputError
from torchcrate.builder.export.formats.base import Format, Written

if TYPE_CHECKING:
    from torchcrate.builder.export.job import Job


class TorchScript(Format):
    suffix = ".pt"
    method_choices = ("script", "trace")

    def methods(self, job: "Job") -> tuple[str, ...]:
        if job.is_torchscript:
            if job.loaded.forward_args:
                raise InputError(
                    "FORWARD_ARGS cannot be bound in a model that is TorchScript already.",
                    "Give the model's code instead: MODEL=file.py:factory.",
                )
            return ("existing",)
        return self.method_choices if job.settings.method == "auto" else (job.settings.method,)

    def write(self, job: "Job", method: str, path: Path) -> Written:
        from torchcrate.builder.export.formats.torchscript import archive, portability, scripting, tracing
        from torchcrate.builder.private_api import TRACED_CONVOLUTION
        from torchcrate.builder.sources.snapshot import undone

        make = {"script": scripting.script, "trace": tracing.trace}.get(method)
        with undone(job.module):  # a trace runs the model
            module: Any = make(job) if make else job.module
        graph = module.inlined_graph
        nodes = list(nodes_of(graph))
        saved = archive.save(module)
        portable, notes = portability.prove(job, nodes, saved) if job.settings.device == "gpu" else (None, ())
        archive.write_without_paths(saved, path)
        kinds = {node.kind() for node in nodes}
        # Loading compiles every saved method, also those that `forward` never calls.
        requires = job.packages_for(kinds | archive.custom_operators(saved))
        return Written(requires, portable, fixed_tf32=TRACED_CONVOLUTION in kinds, notes=notes)


def nodes_of(graph: Any) -> Iterator[Any]:
    """Also those in branches and loops. A node does not keep its graph alive, so the caller must."""
    for node in graph.nodes():
        yield node
        for block in node.blocks():
            yield from nodes_of(block)
