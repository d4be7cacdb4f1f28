"""ONNX files, on ONNX Runtime's CPU kernels. It optimises the graph as it loads, and needs no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchcrate.serving import tasks
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.runtimes.base import Model, Runtime

if TYPE_CHECKING:
    from torchcrate.serving.outputs import Batch, Row
    from torchcrate.serving.tasks.base import Task


@dataclass(frozen=True)
class OnnxModel(Model):
    session: Any
    task: "Task"
    device: str = "cpu"
    device_name: str = "cpu"

    def run(self, batch: "Batch") -> list["Row"]:
        import numpy as np

        arrays = self.session.run(None, {self.session.get_inputs()[0].name: np.ascontiguousarray(batch)})
        names = (output.name for output in self.session.get_outputs())
        return self.task.rows(dict(zip(names, arrays, strict=True)), len(batch), np.asarray)


class OnnxRuntime(Runtime):
    title = "ONNX Runtime"
    formats = {"onnx": "onnx_onnxv1"}
    packages = ("onnxruntime",)
    base_memory = 192 << 20
    precisions = ("fp32", "int8")

    def load(self, folder: ModelFolder, device: str, threads: int | None) -> OnnxModel:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = 4  # failures arrive as exceptions
        # Threads spin between a run's operators, but not after it, when the cores are for picture decoding.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(
            folder.model_file,
            options,
            providers=["CPUExecutionProvider"],
            # It would quantise a layer that an int8 file leaves in fp32 between two quantised ones.
            disabled_optimizers=["WeightBiasQuantization"],
        )
        return OnnxModel(session, tasks.named(folder.info.task))
