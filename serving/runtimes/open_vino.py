"""ONNX files, on OpenVINO's CPU kernels. It needs neither torch nor ONNX Runtime."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchcrate.serving import tasks
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.runtimes.base import Model, Runtime

if TYPE_CHECKING:
    from torchcrate.serving.outputs import Batch, Row
    from torchcrate.serving.tasks.base import Task

_OPTIONS = {
    # Left to itself, OpenVINO computes in bf16 or fp16 on a CPU that has them, and quantises some inputs.
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    # The server shares out the cores. Pinned, all of its instances would take the same ones.
    "NUM_STREAMS": 1,
    "ENABLE_CPU_PINNING": False,
    "ENABLE_HYPER_THREADING": True,
}


@dataclass(frozen=True)
class OpenVinoModel(Model):
    compiled: Any
    task: "Task"
    output_names: tuple[str, ...]  # OpenVINO gives an output the names of the nodes that it merged, too
    device: str = "cpu"
    device_name: str = "cpu"

    def run(self, batch: "Batch") -> list["Row"]:
        import numpy as np

        arrays = self.compiled(batch, share_inputs=False, share_outputs=False)
        return self.task.rows({name: arrays[name] for name in self.output_names}, len(batch), np.asarray)


class OpenVino(Runtime):
    title = "OpenVINO"
    formats = {"onnx": "openvino_onnx"}
    packages = large_packages = ("openvino",)
    base_memory = 256 << 20
    precisions = ("fp32", "int8")

    def load(self, folder: ModelFolder, device: str, threads: int | None) -> OpenVinoModel:
        import openvino

        options = {**_OPTIONS, "INFERENCE_NUM_THREADS": threads or 0}
        compiled = openvino.Core().compile_model(folder.model_file, "CPU", options)
        names = tuple(output.name for output in folder.info.outputs)
        return OpenVinoModel(compiled, tasks.named(folder.info.task), names)
