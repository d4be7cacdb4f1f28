"""What the Open Inference Protocol says about the server and its model, for any transport."""

from typing import Any

from torchcrate import __version__
from torchcrate.serving import runtimes
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.server.service import Service
from torchcrate.serving.server.tensor_requests import PICTURE_INPUT, answer_name, datatype, input_shape


def server() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "classification", "model_configuration", "picture_input"]
    return {"name": "torchcrate", "version": __version__, "extensions": extensions}


def model(service: Service) -> dict[str, Any]:
    return {
        "name": service.name,
        "versions": ["1"],
        **_signature(service.info),
        # Not among `inputs` and `outputs`: clients take those to mean that they must send and may get all.
        "picture_input": {"name": PICTURE_INPUT, "datatype": "BYTES", "shape": [-1]},
        "answer_output": {"name": answer_name(service.info), "datatype": "BYTES", "shape": [-1]},
    }


def configuration(service: Service) -> dict[str, Any]:
    """In Triton's form."""
    signature = _signature(service.info)

    def described(name: str, datatype: str, shape: list[int]) -> dict[str, Any]:
        return {"name": name, "data_type": f"TYPE_{datatype}", "dims": shape[1:]}

    return {
        "name": service.name,
        "platform": signature["platform"],
        "max_batch_size": service.info.batch_size,
        "input": [{**described(**tensor), "format": "FORMAT_NCHW"} for tensor in signature["inputs"]],
        "output": [described(**tensor) for tensor in signature["outputs"]],
    }


def _signature(info: ModelInfo) -> dict[str, Any]:
    return {
        "platform": runtimes.for_format(info.format, info.runtime).formats[info.format],
        "inputs": [{"name": info.input.name, "datatype": "FP32", "shape": input_shape(info)}],
        "outputs": [
            {"name": spec.name, "datatype": datatype(spec.dtype), "shape": [-1, *spec.shape[1:]]}
            for spec in info.outputs
        ],
    }
