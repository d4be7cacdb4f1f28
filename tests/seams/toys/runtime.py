"""A toy runtime: ONNX files on ONNX's reference implementation, in NumPy."""

import numpy as np

from torchcrate.serving import tasks
from torchcrate.serving.runtimes.base import Model, Runtime


class Reference(Runtime):
    title = "ONNX's reference implementation"
    formats = {"onnx": "onnx_reference"}
    packages = ("onnx",)
    base_memory = 100 << 20

    def load(self, folder, device, threads):
        return Evaluator(folder)


class Evaluator(Model):
    device, device_name = "cpu", "NumPy"

    def __init__(self, folder):
        from onnx.reference import ReferenceEvaluator

        self._session = ReferenceEvaluator(str(folder.model_file))
        self._task = tasks.named(folder.info.task)

    def run(self, batch):
        arrays = self._session.run(None, {"input": batch})
        outputs = dict(zip(self._session.output_names, arrays, strict=True))
        return self._task.rows(outputs, len(batch), np.asarray)
