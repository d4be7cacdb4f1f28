"""ONNX (.onnx)."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchcrate.builder.export.formats.base import Format, Written
from torchcrate.builder.source_lines import explain

if TYPE_CHECKING:
    from torchcrate.builder.export.job import Job

_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


class Onnx(Format):
    suffix = ".onnx"
    packages = ("onnx", "onnx_ir", "onnxscript", "onnxruntime")
    keeps_unused_tensors = False

    def write(self, job: "Job", method: str, path: Path) -> Written:
        import onnx_ir
        import torch

        from torchcrate.builder.export.formats.capture import capture

        if job.weight_bytes > _MAX_BYTES:
            raise job.inexpressible("its weights are past the 2 GB that one ONNX file holds")
        program = capture(job, flat=True)
        try:
            # Unoptimised, the weights keep their names and values. ONNX Runtime optimises as it loads.
            exported = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False)
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise job.inexpressible(explain(cause)) from error
        assert exported is not None
        model = exported.model
        if len(model.graph.outputs) != len(job.output_names):
            raise job.inexpressible("it returns separate tensors for each picture of a batch.")
        _name_ends(model.graph, job.output_names)
        graphs: list[onnx_ir.Graph | onnx_ir.Function] = [model.graph, *model.functions.values()]
        for graph in graphs:
            graph.metadata_props.clear()  # it holds source paths
            for node in onnx_ir.traversal.RecursiveGraphIterator(graph):
                node.metadata_props.clear()
        path.write_bytes(onnx_ir.to_proto(model).SerializeToString(deterministic=True))
        return Written()

    def tensors(self, path: Path, model: Any) -> dict[str, Any]:
        from torchcrate.builder.sources.checkpoint.read import onnx_tensors

        return onnx_tensors(path)


def _name_ends(graph: Any, output_names: tuple[str, ...]) -> None:
    """Name the input, the outputs and the batch dimension, moving aside what has those names."""
    import onnx_ir

    ends = dict(zip(("input", *output_names), (*graph.inputs, *graph.outputs), strict=True))
    for node in onnx_ir.traversal.RecursiveGraphIterator(graph):
        for value in node.outputs:
            if value.name in ends:
                value.name += "/inner"
    batch = graph.inputs[0].shape[0]
    for name, value in ends.items():
        value.name = name
        if value.shape is not None and not isinstance(batch, int):
            value.shape = onnx_ir.Shape(["batch" if side == batch else side for side in value.shape])
