"""ONNX (.onnx), for ONNX Runtime on a CPU."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchcrate.builder.errors import InputError
from torchcrate.builder.model.formats import Format, Written
from torchcrate.builder.settings.model import ModelSettings

if TYPE_CHECKING:
    from torchcrate.builder.model.job import Job

_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


def _check(settings: ModelSettings) -> None:
    if settings.device != "cpu":
        raise InputError(
            "FORMAT=onnx does not go with DEVICE=gpu: its image holds ONNX Runtime for the CPU only.",
            "Use FORMAT=onnx DEVICE=cpu; for a GPU, FORMAT=torchscript or FORMAT=export.",
        )
    if settings.precision != "fp32":
        raise InputError(
            f"FORMAT=onnx does not go with PRECISION={settings.precision}: "
            "ONNX Runtime's CPU kernels compute in fp32.",
            f"Use PRECISION=fp32, or FORMAT=torchscript DEVICE=gpu PRECISION={settings.precision}.",
        )


def _write(job: "Job", method: str, path: Path) -> Written:
    import onnx_ir
    import torch

    from torchcrate.builder.model.blame import explain
    from torchcrate.builder.model.capture import capture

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
    _name_ends(model.graph, job.output_names)
    graphs: list[onnx_ir.Graph | onnx_ir.Function] = [model.graph, *model.functions.values()]
    for graph in graphs:
        graph.metadata_props.clear()  # it holds source paths
        for node in onnx_ir.traversal.RecursiveGraphIterator(graph):
            node.metadata_props.clear()
    path.write_bytes(onnx_ir.to_proto(model).SerializeToString(deterministic=True))
    return Written(("onnxruntime",))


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
        if value.shape is not None:
            value.shape = onnx_ir.Shape(["batch" if side == batch else side for side in value.shape])


def _tensors(path: Path, model: Any) -> dict[str, Any]:
    from torchcrate.builder.model.checkpoint.read import onnx_tensors

    return onnx_tensors(path)


FORMAT = Format(
    ".onnx",
    lambda job: ("onnx",),
    _write,
    _tensors,
    complete=False,
    packages=("onnx", "onnx_ir", "onnxscript", "onnxruntime"),
    check=_check,
)
