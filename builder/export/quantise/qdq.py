"""Writes ONNX files with chosen layers in int8, with ONNX Runtime's quantiser."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxscript.optimizer
from onnxruntime import quantization

from torchcrate.builder.errors import StepError, TorchcrateError
from torchcrate.serving.errors import last_line
from torchcrate.serving.outputs import Batch

_PRODUCTS = ("Gemm", "MatMul")
_WEIGHTED = ("Conv", *_PRODUCTS)
# Between convolutions these stay in int8 too, which spares a conversion each way.
_BETWEEN = ("Relu", "Clip", "Add", "MaxPool", "Concat")
_OPERATORS = [*_WEIGHTED, *_BETWEEN]


@dataclass(frozen=True)
class Layer:
    """A node with weights, and those after it that share its precision."""

    name: str
    nodes: tuple[str, ...]


class Quantiser:
    """Calibrates once, for any number of files."""

    def __init__(self, file: Path, batches: Iterable[Batch], scratch: Path) -> None:
        with _refusing():
            # This folds each batch norm into its convolution. Left apart, it would run in fp32.
            folded = onnxscript.optimizer.optimize(onnx.load(file))
            self._model = onnx.shape_inference.infer_shapes(folded)
            self.layers = _layers(self._model.graph)
            if not self.layers:
                raise StepError(
                    "The model has no convolution or linear layer to quantise.", "Use PRECISION=fp32."
                )
            onnx.save(self._model, saved := scratch / "folded.onnx")
            calibrator = quantization.create_calibrator(saved, _OPERATORS, str(scratch / "ranges.onnx"))
            feeds = ({self._model.graph.input[0].name: batch} for batch in batches)
            calibrator.collect_data(SimpleNamespace(get_next=lambda: next(feeds, None)))
            self._ranges = calibrator.compute_data()

    def write(self, layers: Iterable[Layer], file: Path) -> None:
        """`layers` must not be empty, which ONNX Runtime takes for all of them."""
        with _refusing():
            quantiser = quantization.QDQQuantizer(
                copy.deepcopy(self._model),
                per_channel=True,
                # Without VNNI, a CPU adds two products in 16 bits. Weights within ±64 cannot overflow that.
                reduce_range=True,
                weight_qType=quantization.QuantType.QInt8,
                activation_qType=quantization.QuantType.QUInt8,
                tensors_range=copy.deepcopy(self._ranges),
                nodes_to_quantize=[node for layer in layers for node in layer.nodes],
                nodes_to_exclude=[],
                op_types_to_quantize=_OPERATORS,
                # Class scores in 256 steps would often tie.
                extra_options={"OpTypesToExcludeOutputQuantization": list(_PRODUCTS)},
            )
            quantiser.quantize_model()
            quantiser.model.save_model_to_file(file)


def _layers(graph: onnx.GraphProto) -> list[Layer]:
    """In the order in which they run, named after their weights."""
    weights = {tensor.name for tensor in graph.initializer}
    layers: list[Layer] = []
    follows_convolution = False
    for at, node in enumerate(graph.node):
        node.name = f"{node.op_type}_{at}"  # the quantiser goes by names, so they must differ
        if node.op_type in _WEIGHTED and node.input[1] in weights:
            layers.append(Layer(node.input[1].removesuffix(".weight"), (node.name,)))
            follows_convolution = node.op_type not in _PRODUCTS
        elif node.op_type in _BETWEEN and follows_convolution:
            layers[-1] = Layer(layers[-1].name, (*layers[-1].nodes, node.name))
    return layers


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (TorchcrateError, OSError):
        raise
    except Exception as error:
        raise StepError(
            f"ONNX Runtime cannot quantise this model: {last_line(error)}.", "Use PRECISION=fp32."
        ) from error
