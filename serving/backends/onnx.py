"""ONNX files, on ONNX Runtime's CPU kernels. Imports no torch."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import onnxruntime

from torchcrate.serving.backends.base import Batch, Row, SpeedUp
from torchcrate.serving.errors import DeviceError
from torchcrate.serving.folder import ModelFolder, ModelInfo
from torchcrate.serving.outputs import rows_of


@dataclass(frozen=True)
class OnnxModel:
    session: onnxruntime.InferenceSession
    info: ModelInfo
    device: str = "cpu"
    device_name: str = "cpu"

    def run(self, batch: Batch) -> list[Row]:
        arrays = self.session.run(None, {self.session.get_inputs()[0].name: np.ascontiguousarray(batch)})
        names = (output.name for output in self.session.get_outputs())
        return rows_of(dict(zip(names, arrays, strict=True)), len(batch), self.info.task, np.asarray)

    def exact(self) -> AbstractContextManager[None]:
        return nullcontext()

    def speed_ups(self) -> list[SpeedUp]:
        return []  # ONNX Runtime optimises the graph as it loads it

    def healthy(self) -> bool:
        return True


def load(folder: ModelFolder, device: str, threads: int | None) -> OnnxModel:
    if device != "cpu":
        raise DeviceError("An ONNX model runs on the CPU only. Set TORCHCRATE_DEVICE=cpu or auto.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4  # failures arrive as exceptions
    # Threads spin between a run's operators, but not after it, when the cores are for picture decoding.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(folder.model_file, options, providers=["CPUExecutionProvider"])
    return OnnxModel(session, folder.info)
