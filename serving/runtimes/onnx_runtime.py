"""ONNX files, on ONNX Runtime. It optimises the graph as it loads, and needs no torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torchcrate.serving import tasks
from torchcrate.serving.errors import ServingError
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.runtimes import nvidia_driver, onnx_cuda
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


@dataclass
class CudaModel(Model):
    """TF32 is fixed when a session is made, so a check gets a session of its own."""

    model: OnnxModel
    without_tf32: Callable[[], Any]
    device: str = "cuda"
    device_name: str = ""

    def run(self, batch: "Batch") -> list["Row"]:
        return self.model.run(batch)

    @contextmanager
    def exact(self) -> Iterator[None]:
        serving, self.model = self.model, replace(self.model, session=self.without_tf32())
        try:
            yield
        finally:
            self.model = serving

    def healthy(self) -> bool:
        return onnx_cuda.responds()


class OnnxRuntime(Runtime):
    title = "ONNX Runtime"
    formats = {"onnx": "onnx_onnxv1"}
    packages = ("onnxruntime",)
    base_memory = 192 << 20
    precisions = ("fp32", "int8")
    gpu_build = onnx_cuda.BUILD

    def gpu_problem(self) -> str | None:
        return onnx_cuda.gpu_problem()

    def link_cuda(self) -> None:
        try:
            onnx_cuda.link()
        except ServingError as error:
            raise ServingError(f"This is a gpu image, and {error}.") from error

    def load(self, folder: ModelFolder, device: str, threads: int | None) -> Model:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = 4  # failures arrive as exceptions
        # Threads spin between a run's operators, but not after it, when the cores are for picture decoding.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        task = tasks.named(folder.info.task)
        if device == "cuda":
            on_gpu = partial(onnx_cuda.session, folder.model_file, options)
            model = OnnxModel(on_gpu(), task)
            return CudaModel(model, partial(on_gpu, tf32=False), device_name=nvidia_driver.gpu_name())
        session = onnxruntime.InferenceSession(
            folder.model_file,
            options,
            providers=["CPUExecutionProvider"],
            # It would quantise a layer that an int8 file leaves in fp32 between two quantised ones.
            disabled_optimizers=["WeightBiasQuantization"],
        )
        return OnnxModel(session, task)
